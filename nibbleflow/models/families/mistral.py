"""Mistral: Llama, with a sliding window in its first releases."""

from dataclasses import replace
from typing import Any

from pydantic import BaseModel, PositiveInt

from nibbleflow.models.architecture import Architecture, Family
from nibbleflow.models.families.llama import llama


class _Config(BaseModel):
    sliding_window: PositiveInt | None = 4096


def mistral(config: dict[str, Any]) -> Architecture:
    """Read a Mistral configuration."""
    dense = llama({"num_key_value_heads": 8} | config)
    return replace(dense, window=_Config.model_validate(config).sliding_window)


FAMILIES = [Family("mistral", "MistralForCausalLM", mistral)]
