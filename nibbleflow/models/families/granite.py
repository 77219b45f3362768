"""Granite-MoE: experts in every layer, and four multipliers."""

from dataclasses import replace
from typing import Any

from pydantic import BaseModel, PositiveFloat, PositiveInt

from nibbleflow.models.architecture import Architecture, Count, Family, Multipliers
from nibbleflow.models.families.llama import llama
from nibbleflow.models.parts.moe import MoE


class _Config(BaseModel):
    intermediate_size: PositiveInt = 11_008
    num_local_experts: Count = 8
    num_experts_per_tok: PositiveInt = 2
    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0


def granite_moe(config: dict[str, Any]) -> Architecture:
    """Read a Granite-MoE configuration."""
    dense = llama(config | {"mlp_bias": False})
    parsed = _Config.model_validate(config)
    moe = MoE(
        num_experts=parsed.num_local_experts,
        top_k=parsed.num_experts_per_tok,
        expert_width=parsed.intermediate_size,
        normalize=True,
        module="block_sparse_moe",
        router_module="router.layer",
    )
    multipliers = Multipliers(parsed.embedding_multiplier, parsed.residual_multiplier, parsed.logits_scaling)
    return (
        replace(dense, multipliers=multipliers).with_mixers(scale=parsed.attention_multiplier).with_ffn(moe)
    )


FAMILIES = [Family("granitemoe", "GraniteMoeForCausalLM", granite_moe)]
