"""What a model folder says about chatting: its template, and how its authors want it sampled."""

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
    template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    sampling: dict[str, float] = field(default_factory=dict)
    problem: str = "This model has no chat template."  # why there is none


def read_chat(folder: Path) -> ChatConfig:
    """Never raises: a model whose chat files are damaged can still complete text."""
    try:
        config = read_json(folder, TOKENIZER_CONFIG) or {}
        template = _template(folder, config)
        generation = read_json(folder, GENERATION_CONFIG) or {}
    except (CheckpointError, OSError, UnicodeDecodeError) as error:
        return ChatConfig(problem=f"This model's chat template cannot be read. {error}")
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token")
    }
    sampling = {name: value for name in SAMPLING if isinstance(value := generation.get(name), int | float)}
    if sampling.get("top_k") == 0:  # transformers' way to turn it off
        del sampling["top_k"]
    return ChatConfig(
        template, {name: text for name, text in tokens.items() if isinstance(text, str)}, sampling
    )


def _template(folder: Path, config: dict[str, Any]) -> str | None:
    if (content := read_small_file(folder, TEMPLATE)) is not None:
        return content.decode("utf-8-sig")
    found = config.get("chat_template") or (read_json(folder, OLDER_TEMPLATE) or {}).get("chat_template")
    if isinstance(found, list):
        named = (entry for entry in found if isinstance(entry, dict) and entry.get("name") == "default")
        found = next(named, {}).get("template")
    return found if isinstance(found, str) else None
