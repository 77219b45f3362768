"""Mistral and Ministral: Llama, with a sliding window in all layers or in some."""

from typing import Any

from pydantic import BaseModel

from nibbleflow.models.architecture import Architecture, Family
from nibbleflow.models.families.llama import SLIDING_ATTENTION, layers_of_type, llama, read_window

DEFAULTS = {
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
}
FIXED = {"attention_bias": False, "mlp_bias": False}  # whatever config.json says


class _Config(BaseModel):
    layer_types: list[str] | None = None


def mistral(config: dict[str, Any]) -> Architecture:
    """Read a Mistral configuration. With `layer_types` it is a Ministral, whatever it is called."""
    config = DEFAULTS | config | FIXED
    model = llama(config)
    layer_types = _Config.model_validate(config).layer_types
    sliding = None if layer_types is None else layers_of_type(SLIDING_ATTENTION, layer_types, model)
    return model.with_window(read_window(config), sliding)


FAMILIES = [
    Family("mistral", "MistralForCausalLM", mistral),
    Family("ministral", "MinistralForCausalLM", mistral),
]
