"""Phi-3 and Phi-4: Llama, with q, k and v stored as one tensor, and gate and up as another."""

from dataclasses import replace
from typing import Any

from nibbleflow.models.architecture import (
    Architecture,
    Family,
    refuse_if_used,
)
from nibbleflow.models.families.llama import llama, read_rope, read_window
from nibbleflow.models.parts.mlp import MLP

DEFAULTS = {
    "vocab_size": 32_064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}
FIXED = {"attention_bias": False, "mlp_bias": False}  # whatever config.json says


def phi3(config: dict[str, Any]) -> Architecture:
    """Read a Phi-3 configuration."""
    model = llama(DEFAULTS | config | FIXED, has_partial_rope=True)
    first = model.layers[0]
    # This family takes yarn for another name of longrope, whose frequencies change with a request's length.
    refuse_if_used({"RoPE type 'longrope'": read_rope(DEFAULTS | config).rope_type == "yarn"})
    assert isinstance(first.ffn, MLP)
    mlp = replace(first.ffn, gate_up_modules=("gate_up_proj",))
    return model.with_attention(qkv_modules=("qkv_proj",)).with_ffn(mlp).with_window(read_window(config))


FAMILIES = [Family("phi3", "Phi3ForCausalLM", phi3)]
