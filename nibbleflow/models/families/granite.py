"""Granite-MoE: experts in every layer, and four multipliers."""

from dataclasses import replace
from typing import Any

from pydantic import BaseModel, PositiveFloat, PositiveInt

from nibbleflow.models.architecture import Architecture, Count, Experts, Family
from nibbleflow.models.families.llama import llama


class _Config(BaseModel):
    num_local_experts: Count
    num_experts_per_tok: PositiveInt
    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0


def granite_moe(config: dict[str, Any]) -> Architecture:
    dense = llama(config)
    read = _Config.model_validate(config).model_dump()
    count = read.pop("num_local_experts")
    per_token = read.pop("num_experts_per_tok")
    layers = tuple(range(dense.layers))
    experts = Experts(count, per_token, dense.mlp_width, True, layers, "block_sparse_moe", "router.layer")
    return replace(dense, experts=experts, **read)


FAMILIES = [Family("granitemoe", "GraniteMoeForCausalLM", granite_moe)]
