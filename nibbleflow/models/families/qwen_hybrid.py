"""Qwen3-Next, Qwen3.5 and Qwen3.5-MoE, in which most layers have a gated delta net in place of attention."""

from dataclasses import replace
from typing import Any

from pydantic import BaseModel, Field, PositiveInt

from nibbleflow.models.architecture import Architecture, Count, Family, ModuleNames, refuse_if_used
from nibbleflow.models.families.llama import layers_of_type, llama
from nibbleflow.models.multimodal import TEXT_ROOT, TOWERS, wrapped
from nibbleflow.models.parts.delta_net import GatedDeltaNet
from nibbleflow.models.parts.mlp import MLP
from nibbleflow.models.parts.moe import MoE

SHARED_DEFAULTS = {
    "vocab_size": 248_320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32_768,
    "partial_rotary_factor": 0.25,
}
DENSE_DEFAULTS = SHARED_DEFAULTS | {"intermediate_size": 12_288, "num_key_value_heads": 4}
MOE_DEFAULTS = SHARED_DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
NEXT_DEFAULTS = MOE_DEFAULTS | {
    "vocab_size": 151_936,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
}
ALL_SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": None, "norm_topk_prob": True}
# transformers saves a text model that it took out of its wrapper under the wrapper's names.
UNWRAPPED = ModuleNames(ignored=f"{ModuleNames.ignored}|{TOWERS}", moves=(("model.", TEXT_ROOT),))


class _Config(BaseModel):
    layer_types: list[str] | None = None
    full_attention_interval: PositiveInt = 4
    linear_conv_kernel_dim: int = Field(4, ge=2, le=16)
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32


class _ExpertConfig(BaseModel):
    num_experts: Count
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512
    norm_topk_prob: bool = True
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None


def qwen3_5(config: dict[str, Any]) -> Architecture:
    """Read the configuration of a dense Qwen3.5's text model."""
    return replace(_hybrid(DENSE_DEFAULTS | config), names=UNWRAPPED)


def qwen3_5_moe(config: dict[str, Any]) -> Architecture:
    """Read the configuration of a Qwen3.5-MoE's text model."""
    config = MOE_DEFAULTS | config | ALL_SPARSE
    return replace(_with_experts(_hybrid(config), config), names=UNWRAPPED)


def qwen3_next(config: dict[str, Any]) -> Architecture:
    """Read a Qwen3-Next configuration."""
    config = NEXT_DEFAULTS | config
    return _with_experts(_hybrid(config, is_interleaved=True), config)


def _hybrid(config: dict[str, Any], is_interleaved: bool = False) -> Architecture:
    """Read what the three share: zero-centred norms, gated attention, and the delta net's layers."""
    parsed = _Config.model_validate(config)
    output_gate = config.get("output_gate_type", "swish")
    refuse_if_used(
        {
            "attention_bias": config.get("attention_bias"),
            "attention without attn_output_gate": config.get("attn_output_gate") is False,
            f"output_gate_type {output_gate!r}": output_gate not in ("swish", "silu"),
        }
    )
    model = llama(config | {"mlp_bias": False}, has_partial_rope=True)
    epsilon = model.norm.norm_epsilon
    model = model.with_attention(qk_norm_epsilon=epsilon, has_output_gate=True).with_zero_centred_norms()
    if parsed.layer_types is None:
        linear = {index for index in range(len(model.layers)) if (index + 1) % parsed.full_attention_interval}
    else:
        linear = layers_of_type("linear_attention", parsed.layer_types, model)
    refuse_if_used({"no layer of full attention": len(linear) == len(model.layers)})
    delta_net = GatedDeltaNet(
        key_heads=parsed.linear_num_key_heads,
        value_heads=parsed.linear_num_value_heads,
        key_dim=parsed.linear_key_head_dim,
        value_dim=parsed.linear_value_head_dim,
        conv_width=parsed.linear_conv_kernel_dim,
        norm_epsilon=epsilon,
        is_interleaved=is_interleaved,
    )
    return model.with_mixer(delta_net, linear)


def _with_experts(model: Architecture, config: dict[str, Any]) -> Architecture:
    parsed = _ExpertConfig.model_validate(config)
    moe = MoE(
        num_experts=parsed.num_experts,
        top_k=parsed.num_experts_per_tok,
        expert_width=parsed.moe_intermediate_size,
        normalize=parsed.norm_topk_prob,
        shared=MLP(parsed.shared_expert_intermediate_size, module="mlp.shared_expert"),
        has_shared_gate=True,
    )
    sparse_layers = range(parsed.decoder_sparse_step - 1, len(model.layers), parsed.decoder_sparse_step)
    return model.with_ffn(moe, set(sparse_layers).difference(parsed.mlp_only_layers or ()))


FAMILIES = [
    Family("qwen3_next", "Qwen3NextForCausalLM", qwen3_next),
    Family("qwen3_5_text", "Qwen3_5ForCausalLM", qwen3_5),
    Family("qwen3_5", "Qwen3_5ForConditionalGeneration", wrapped(qwen3_5, ("qwen3_5_text",), is_tied=False)),
    Family("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", qwen3_5_moe),
    Family(
        "qwen3_5_moe",
        "Qwen3_5MoeForConditionalGeneration",
        wrapped(qwen3_5_moe, ("qwen3_5_moe_text",), is_tied=False),
    ),
]
