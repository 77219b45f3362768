"""Granite-MoE, and Granite 4.0 without Mamba: Llama with four multipliers, and often with experts."""

from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from nibbleflow.models.architecture import (
    Architecture,
    Family,
    ModuleNames,
    Multipliers,
    refuse_if_used,
)
from nibbleflow.models.families.llama import llama
from nibbleflow.models.parts.mlp import MLP
from nibbleflow.models.parts.moe import MoE

NAMES = ModuleNames(renames=((r"\.router\.weight$", ".router.layer.weight"),))
ATTENTION_TYPES = {"attention", "full_attention"}


class _Config(BaseModel):
    intermediate_size: PositiveInt = 11_008
    num_local_experts: int = Field(8, ge=0, le=1024)
    num_experts_per_tok: NonNegativeInt = 2
    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0


class _HybridConfig(_Config):
    shared_intermediate_size: PositiveInt = 1024
    position_embedding_type: str | None = None
    layer_types: list[str] | None = Field(
        None, validation_alias=AliasChoices("layer_types", "layers_block_type")
    )


def granite_moe(config: dict[str, Any]) -> Architecture:
    """Read a Granite-MoE configuration."""
    parsed = _Config.model_validate(config)
    return _granite(config, parsed).with_ffn(_moe(parsed, None))


def granite_4(config: dict[str, Any]) -> Architecture:
    """Read a Granite 4.0 configuration. Every layer has a shared MLP, beside any experts."""
    parsed = _HybridConfig.model_validate(config)
    refuse_if_used({"Mamba layers": not ATTENTION_TYPES.issuperset(parsed.layer_types or ["mamba"])})
    model = _granite(config, parsed)
    if parsed.position_embedding_type != "rope":
        model = model.with_attention(rope=None)
    shared = MLP(
        parsed.shared_intermediate_size,
        module="shared_mlp",
        gate_up_modules=("input_linear",),
        down_module="output_linear",
    )
    return model.with_ffn(_moe(parsed, shared) if parsed.num_local_experts else shared)


def _granite(config: dict[str, Any], parsed: _Config) -> Architecture:
    dense = llama(config | {"mlp_bias": False})
    multipliers = Multipliers(parsed.embedding_multiplier, parsed.residual_multiplier, parsed.logits_scaling)
    return replace(dense, multipliers=multipliers, names=NAMES).with_attention(
        scale=parsed.attention_multiplier
    )


def _moe(parsed: _Config, shared: MLP | None) -> MoE:
    return MoE(
        num_experts=parsed.num_local_experts,
        top_k=parsed.num_experts_per_tok,
        expert_width=parsed.intermediate_size,
        normalize=True,
        shared=shared,
        module="block_sparse_moe",
        router_module="router.layer",
    )


FAMILIES = [
    Family("granitemoe", "GraniteMoeForCausalLM", granite_moe),
    Family("granitemoehybrid", "GraniteMoeHybridForCausalLM", granite_4),
]
