"""Mixtral: Mistral, with experts in every layer."""

from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, PositiveInt

from nibbleflow.models.architecture import (
    Architecture,
    Count,
    Family,
    ModuleNames,
)
from nibbleflow.models.families.llama import llama, read_window
from nibbleflow.models.parts.moe import MoE

DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}
FIXED = {"attention_bias": False, "mlp_bias": False}  # whatever config.json says
NAMES = ModuleNames(
    renames=(
        (r"\.mlp\.", ".block_sparse_moe."),
        (r"\.gate_proj\b", ".w1"),
        (r"\.up_proj\b", ".w3"),
        (r"\.down_proj\b", ".w2"),
    )
)


class _Config(BaseModel):
    intermediate_size: PositiveInt = 14_336
    num_local_experts: Count = Field(8, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt = 2


def mixtral(config: dict[str, Any]) -> Architecture:
    """Read a Mixtral configuration."""
    dense = llama(DEFAULTS | config | FIXED).with_window(read_window(config))
    parsed = _Config.model_validate(config)
    moe = MoE(
        num_experts=parsed.num_local_experts,
        top_k=parsed.num_experts_per_tok,
        expert_width=parsed.intermediate_size,
        normalize=True,
        module="block_sparse_moe",
        expert_modules=("w1", "w3", "w2"),
    )
    return replace(dense, names=NAMES).with_ffn(moe)


FAMILIES = [Family("mixtral", "MixtralForCausalLM", mixtral)]
