"""Bailing MoE, as in Ling and Ring: shared experts, with softmax routing or, from version 2, sigmoid.

transformers lacks this family, and its versions differ in their defaults, so config.json must be explicit.
"""

from dataclasses import replace
from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from nibbleflow.models.architecture import (
    Architecture,
    Count,
    Family,
    ModuleNames,
    refuse_if_used,
)
from nibbleflow.models.families.llama import llama
from nibbleflow.models.parts.mlp import MLP
from nibbleflow.models.parts.moe import GroupedRouting, MoE

NAMES = ModuleNames(embedding="model.word_embeddings", mtp_norm="final_layernorm")
SECOND_VERSION = "BailingMoeV2ForCausalLM"
REQUIRED = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "rms_norm_eps")


class _Config(BaseModel):
    num_experts: Count
    num_experts_per_tok: PositiveInt
    num_shared_experts: NonNegativeInt | None
    moe_intermediate_size: PositiveInt
    moe_shared_expert_intermediate_size: PositiveInt | None = None
    first_k_dense_replace: NonNegativeInt
    norm_topk_prob: bool
    score_function: str | None = None
    moe_router_enable_expert_bias: bool = False
    n_group: NonNegativeInt | None = None
    topk_group: NonNegativeInt | None = None
    routed_scaling_factor: PositiveFloat = 1.0
    partial_rotary_factor: PositiveFloat | None = None
    rotary_dim: PositiveInt | None = None
    use_qk_norm: bool = False
    use_qkv_bias: bool = False
    num_nextn_predict_layers: int = Field(0, ge=0, le=16)


def bailing_moe(config: dict[str, Any]) -> Architecture:
    """Read a Bailing MoE configuration."""
    parsed = _Config.model_validate(config)
    if missing := [key for key in REQUIRED if key not in config]:
        raise ValueError(f"{missing[0]} is missing")
    if not (config.get("rope_theta") or config.get("rope_parameters")):
        raise ValueError("rope_theta is missing")
    is_second_version = SECOND_VERSION in (config.get("architectures") or ())
    if is_second_version and not (parsed.partial_rotary_factor or parsed.rotary_dim):
        raise ValueError("partial_rotary_factor or rotary_dim is missing")
    flags = ("use_bias", "norm_head", "norm_softmax", "multi_gate", "using_split_qkv_in_self_attention")
    refuse_if_used({flag: config.get(flag) for flag in (*flags, "use_sliding_window")})

    model = llama(config, has_partial_rope=True)
    if parsed.rotary_dim and not parsed.partial_rotary_factor:
        factor = parsed.rotary_dim / model.attention_shapes()[0].head_dim
        model = llama(config | {"partial_rotary_factor": factor}, has_partial_rope=True)
    model = model.with_attention(
        qkv_bias=parsed.use_qkv_bias,
        output_bias=False,
        qk_norm_epsilon=model.norm.norm_epsilon if parsed.use_qk_norm else None,
        module="attention",
        qkv_modules=("query_key_value",),
        output_module="dense",
        qk_norm_modules=("query_layernorm", "key_layernorm"),
    )
    num_layers = len(model.layers)
    model = replace(model, names=NAMES).ignoring_mtp_layers(parsed.num_nextn_predict_layers)
    return model.with_ffn(_read_moe(parsed), range(parsed.first_k_dense_replace, num_layers))


def _read_moe(parsed: _Config) -> MoE:
    is_sigmoid = parsed.score_function == "sigmoid"
    is_plain = not parsed.n_group and parsed.routed_scaling_factor == 1
    is_softmax = parsed.score_function in (None, "softmax") and is_plain
    is_known = is_sigmoid if parsed.moe_router_enable_expert_bias else is_softmax
    refuse_if_used(
        {"routing that is neither a plain softmax nor a sigmoid with an expert bias": not is_known}
    )
    sigmoid = GroupedRouting(
        parsed.n_group or 1, parsed.topk_group or 1, parsed.routed_scaling_factor, "expert_bias"
    )
    shared_width = parsed.moe_shared_expert_intermediate_size or parsed.moe_intermediate_size
    shared = MLP(shared_width * (parsed.num_shared_experts or 0), module="mlp.shared_experts")
    return MoE(
        num_experts=parsed.num_experts,
        top_k=parsed.num_experts_per_tok,
        expert_width=parsed.moe_intermediate_size,
        normalize=parsed.norm_topk_prob,
        routing=sigmoid if is_sigmoid else None,
        shared=shared if shared.width else None,
    )


FAMILIES = [Family("bailing_moe", "BailingMoeForCausalLM", bailing_moe, (SECOND_VERSION,))]
