"""Qwen2, Qwen3 and Qwen3-MoE."""

from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, PositiveInt

from nibbleflow.models.architecture import Architecture, Count, Experts, Family
from nibbleflow.models.families.llama import llama


class _ExpertConfig(BaseModel):
    num_experts: Count = Field(validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None


def qwen2(config: dict[str, Any]) -> Architecture:
    return replace(llama(config), qkv_bias=True, output_bias=False)


def qwen3(config: dict[str, Any]) -> Architecture:
    return replace(llama({"head_dim": 128} | config), qk_norm=True)


def qwen3_moe(config: dict[str, Any]) -> Architecture:
    dense = llama(config)
    read = _ExpertConfig.model_validate(config)
    sparse = range(read.decoder_sparse_step - 1, dense.layers, read.decoder_sparse_step)
    experts = Experts(
        count=read.num_experts,
        per_token=read.num_experts_per_tok,
        width=read.moe_intermediate_size,
        normalize=read.norm_topk_prob,
        layers=tuple(layer for layer in sparse if layer not in (read.mlp_only_layers or ())),
    )
    return replace(dense, qk_norm=True, experts=experts)


FAMILIES = [
    Family("qwen2", "Qwen2ForCausalLM", qwen2),
    Family("qwen3", "Qwen3ForCausalLM", qwen3),
    Family("qwen3_moe", "Qwen3MoeForCausalLM", qwen3_moe),
]
