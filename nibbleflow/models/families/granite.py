"""Granite-MoE: experts in every layer, and four multipliers."""

from dataclasses import replace
from typing import Any

from pydantic import BaseModel, PositiveFloat, PositiveInt

from nibbleflow.models.architecture import Architecture, Count, Experts, Family
from nibbleflow.models.families.llama import llama


class _Config(BaseModel):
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
    experts = Experts(
        count=parsed.num_local_experts,
        per_token=parsed.num_experts_per_tok,
        width=dense.mlp_width,
        normalize=True,
        layers=tuple(range(dense.layers)),
        module="block_sparse_moe",
        router="router.layer",
    )
    return replace(
        dense,
        experts=experts,
        embedding_multiplier=parsed.embedding_multiplier,
        attention_multiplier=parsed.attention_multiplier,
        residual_multiplier=parsed.residual_multiplier,
        logits_scaling=parsed.logits_scaling,
    )


FAMILIES = [Family("granitemoe", "GraniteMoeForCausalLM", granite_moe)]
