"""Mistral: Llama, with a sliding window in its first releases."""

from typing import Any

from nibbleflow.models.architecture import Architecture, Family
from nibbleflow.models.families.llama import llama, read_window

DEFAULTS = {
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
}
FIXED = {"attention_bias": False, "mlp_bias": False}  # whatever config.json says


def mistral(config: dict[str, Any]) -> Architecture:
    """Read a Mistral configuration."""
    config = DEFAULTS | config | FIXED
    return llama(config).with_window(read_window(config))


FAMILIES = [Family("mistral", "MistralForCausalLM", mistral)]
