"""Reads a model folder's chat template and its authors' sampling defaults."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nibbleflow.checkpoint.description import GENERATION_CONFIG, TOKENIZER_CONFIG
from nibbleflow.errors import CheckpointError
from nibbleflow.files.small import read_json, read_small_file

TEMPLATE = "chat_template.jinja"
OLDER_TEMPLATE = "chat_template.json"
SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class ChatConfig:
    """A model's chat template, the special tokens that it may use, and the sampling defaults."""

    template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    sampling: dict[str, float] = field(default_factory=dict)
    problem: str = "This model has no chat template."  # the reason, if `template` is None


def read_chat(folder: Path) -> ChatConfig:
    """Read a folder's chat files. This never raises: a model with damaged ones can still complete text."""
    try:
        config = read_json(folder, TOKENIZER_CONFIG) or {}
        template = _read_template(folder, config)
        generation = read_json(folder, GENERATION_CONFIG) or {}
    except (CheckpointError, OSError, UnicodeDecodeError) as error:
        return ChatConfig(problem=f"This model's chat template cannot be read. {error}")
    return ChatConfig(template, _special_tokens(config), _sampling_defaults(generation))


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Return the text of `eos_token` and the like, each given as a string or as an object with `content`."""
    tokens = {}
    for name, value in config.items():
        text = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(text, str):
            tokens[name] = text
    return tokens


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, float]:
    sampling = {name: generation[name] for name in SAMPLING if isinstance(generation.get(name), int | float)}
    if sampling.get("top_k") == 0:  # transformers' way to turn it off
        del sampling["top_k"]
    return sampling


def _read_template(folder: Path, config: dict[str, Any]) -> str | None:
    """Read the template from its own file, else from the tokenizer's configuration or the older JSON file."""
    content = read_small_file(folder, TEMPLATE)
    if content is not None:
        return content.decode("utf-8-sig")
    template = config.get("chat_template") or (read_json(folder, OLDER_TEMPLATE) or {}).get("chat_template")
    if isinstance(template, list):  # of named templates
        defaults = [entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default"]
        template = defaults[0].get("template") if defaults else None
    return template if isinstance(template, str) else None
