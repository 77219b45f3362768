"""Reads a model folder's chat template and its authors' sampling defaults."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from nibbleflow.checkpoint.description import GENERATION_CONFIG
from nibbleflow.checkpoint.tokenizer import read_tokenizer
from nibbleflow.files.small import read_json

SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class ChatConfig:
    """A model's chat template, the special tokens that it may use, and the sampling defaults."""

    template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    sampling: dict[str, float] = field(default_factory=dict)
    problem: str = "This model has no chat template."  # the reason, if `template` is None


def read_chat(folder: Path) -> ChatConfig:
    """Read a folder's chat template, special tokens and sampling defaults."""
    tokenizer = read_tokenizer(folder)
    chat = ChatConfig(tokenizer.chat_template, tokenizer.special_tokens, read_sampling_defaults(folder))
    if tokenizer.template_flaw and tokenizer.chat_template is None:
        return replace(chat, problem=f"This model's chat template cannot be used: {tokenizer.template_flaw}.")
    return chat


def read_sampling_defaults(folder: Path) -> dict[str, float]:
    """Read the sampling values that a model's authors recommend."""
    generation = read_json(folder, GENERATION_CONFIG) or {}
    sampling = {name: generation[name] for name in SAMPLING if isinstance(generation.get(name), int | float)}
    if sampling.get("top_k") == 0:  # transformers' way to turn it off
        del sampling["top_k"]
    return sampling
