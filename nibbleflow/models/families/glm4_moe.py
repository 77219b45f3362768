"""GLM-4-MoE, as in GLM-4.5: partial RoPE, a shared expert, and grouped sigmoid routing."""

from typing import Any

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from nibbleflow.models.architecture import (
    Architecture,
    Count,
    Family,
    refuse_if_used,
)
from nibbleflow.models.families.llama import llama
from nibbleflow.models.parts.mlp import MLP
from nibbleflow.models.parts.moe import GroupedRouting, MoE

PUBLISHED_DEPTHS = (46, 92)  # in layers
DEFAULTS = {
    "vocab_size": 151_552,
    "intermediate_size": 10_944,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
}


class _Config(BaseModel):
    n_routed_experts: Count = Field(
        128, validation_alias=AliasChoices("num_local_experts", "n_routed_experts")
    )
    n_shared_experts: NonNegativeInt = 1
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 1408
    first_k_dense_replace: NonNegativeInt = 1
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: PositiveFloat = 1.0
    norm_topk_prob: bool = True
    use_qk_norm: bool = False
    num_mtp_layers: int = Field(
        1, ge=0, le=16, validation_alias=AliasChoices("num_nextn_predict_layers", "num_mtp_layers")
    )


def glm4_moe(config: dict[str, Any]) -> Architecture:
    """Read a GLM-4-MoE configuration."""
    dense = llama(DEFAULTS | config | {"mlp_bias": False}, has_partial_rope=True)
    parsed = _Config.model_validate(config)
    refuse_if_used({"no shared expert": not parsed.n_shared_experts})
    moe = MoE(
        num_experts=parsed.n_routed_experts,
        top_k=parsed.num_experts_per_tok,
        expert_width=parsed.moe_intermediate_size,
        normalize=parsed.norm_topk_prob,
        routing=GroupedRouting(parsed.n_group, parsed.topk_group, parsed.routed_scaling_factor),
        shared=MLP(parsed.moe_intermediate_size * parsed.n_shared_experts, module="mlp.shared_experts"),
    )
    num_layers = len(dense.layers)
    qk_norm_epsilon = dense.norm.norm_epsilon if parsed.use_qk_norm else None
    model = dense.ignoring_mtp_layers(parsed.num_mtp_layers, PUBLISHED_DEPTHS)
    model = model.with_attention(output_bias=False, qk_norm_epsilon=qk_norm_epsilon)
    return model.with_ffn(moe, range(parsed.first_k_dense_replace, num_layers))


FAMILIES = [Family("glm4_moe", "Glm4MoeForCausalLM", glm4_moe)]
