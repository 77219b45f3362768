"""Mistral: Llama, with a sliding window in its first releases."""

from typing import Any

from pydantic import BaseModel, PositiveInt

from nibbleflow.models.architecture import Architecture, Family
from nibbleflow.models.families.llama import llama

DEFAULTS = {"intermediate_size": 14_336, "num_key_value_heads": 8, "max_position_embeddings": 131_072}
FIXED = {"attention_bias": False, "mlp_bias": False}  # whatever config.json says


class _Config(BaseModel):
    sliding_window: PositiveInt | None = 4096


def mistral(config: dict[str, Any]) -> Architecture:
    """Read a Mistral configuration."""
    dense = llama(DEFAULTS | config | FIXED)
    return dense.with_mixers(window=_Config.model_validate(config).sliding_window)


FAMILIES = [Family("mistral", "MistralForCausalLM", mistral)]
