"""The families Qwen2, Qwen3 and Qwen3-MoE."""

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
    """Read a Qwen2 configuration: Llama with a bias on Q, K and V."""
    return replace(llama(config), qkv_bias=True, output_bias=False)


def qwen3(config: dict[str, Any]) -> Architecture:
    """Read a Qwen3 configuration: Llama with QK-norm."""
    return replace(llama({"head_dim": 128} | config), qk_norm=True)


def qwen3_moe(config: dict[str, Any]) -> Architecture:
    """Read a Qwen3-MoE configuration, which has QK-norm, and experts in some or all layers."""
    dense = llama(config)
    parsed = _ExpertConfig.model_validate(config)
    sparse_layers = range(parsed.decoder_sparse_step - 1, dense.layers, parsed.decoder_sparse_step)
    experts = Experts(
        count=parsed.num_experts,
        per_token=parsed.num_experts_per_tok,
        width=parsed.moe_intermediate_size,
        normalize=parsed.norm_topk_prob,
        layers=tuple(layer for layer in sparse_layers if layer not in (parsed.mlp_only_layers or ())),
    )
    return replace(dense, qk_norm=True, experts=experts)


FAMILIES = [
    Family("qwen2", "Qwen2ForCausalLM", qwen2),
    Family("qwen3", "Qwen3ForCausalLM", qwen3),
    Family("qwen3_moe", "Qwen3MoeForCausalLM", qwen3_moe),
]
