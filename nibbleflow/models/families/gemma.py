"""Gemma 3 and 4: sliding windows by layer, two RoPEs, GELU, and a norm after each part too."""

from dataclasses import replace
from typing import Any

from pydantic import BaseModel, PositiveFloat, PositiveInt

from nibbleflow.models.architecture import Architecture, Count, Family, Multipliers, refuse_if_used
from nibbleflow.models.families.llama import (
    ROPE_TYPES,
    SLIDING_ATTENTION,
    layers_of_type,
    llama,
    read_rope,
)
from nibbleflow.models.multimodal import wrapped
from nibbleflow.models.parts.mlp import MLP
from nibbleflow.models.parts.moe import MoE
from nibbleflow.models.parts.norm import Norm
from nibbleflow.models.parts.parallel_ffn import ParallelFFN
from nibbleflow.models.parts.rope import PROPORTIONAL

SHARED_DEFAULTS = {
    "hidden_size": 2304,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}
GEMMA_3_DEFAULTS = SHARED_DEFAULTS | {"vocab_size": 262_208, "num_hidden_layers": 26, "sliding_window": 4096}
GEMMA_4_DEFAULTS = SHARED_DEFAULTS | {"vocab_size": 262_144, "num_hidden_layers": 30, "sliding_window": 512}
GELU = "gelu_pytorch_tanh"
# Llama's reader would take these for its own.
NOT_LLAMAS = {"hidden_act": "silu", "mlp_bias": False, "rope_parameters": None, "rope_scaling": None}


class _Ropes(BaseModel):
    """RoPE's parameters by the type of layer. Some saves have plain keys beside these, which mean nothing."""

    sliding_attention: dict[str, Any] | None = None
    full_attention: dict[str, Any] | None = None


GEMMA_4_ROPES = _Ropes(
    sliding_attention={"rope_theta": 1e4},
    full_attention={"rope_type": PROPORTIONAL, "partial_rotary_factor": 0.25, "rope_theta": 1e6},
)


class _Config(BaseModel):
    intermediate_size: PositiveInt = 9216
    hidden_activation: str = GELU
    sliding_window: PositiveInt | None
    sliding_window_pattern: PositiveInt = 6
    layer_types: list[str] | None = None
    rope_parameters: _Ropes | None = None
    final_logit_softcapping: PositiveFloat | None = None


class _Gemma3Config(_Config):
    query_pre_attn_scalar: PositiveFloat = 256
    rope_theta: PositiveFloat = 1e6
    rope_local_base_freq: PositiveFloat = 1e4
    rope_scaling: dict[str, Any] | None = None


class _Gemma4Config(_Config):
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[int, dict[str, PositiveInt]] | None = None
    attention_k_eq_v: bool = False
    enable_moe_block: bool = False


class _ExpertConfig(BaseModel):
    num_experts: Count
    top_k_experts: PositiveInt
    moe_intermediate_size: PositiveInt


def gemma3(config: dict[str, Any]) -> Architecture:
    """Read the configuration of Gemma 3's text model."""
    config = GEMMA_3_DEFAULTS | config
    parsed = _Gemma3Config.model_validate(config)
    scaling = parsed.rope_scaling or {}
    refuse_if_used(
        {key: config.get(key) for key in ("attn_logit_softcapping", "use_bidirectional_attention")}
        | {"a rope_scaling without rope_type": scaling and "rope_type" not in scaling}
    )
    given = parsed.rope_parameters or _Ropes()
    local_rope = {"rope_theta": parsed.rope_local_base_freq} | (given.sliding_attention or {})
    global_rope = {"rope_theta": parsed.rope_theta} | (given.full_attention or {})
    global_rope |= scaling
    model = _gemma(config, parsed)
    model = _with_ropes_and_window(model, parsed, _sliding_layers(model, parsed), local_rope, global_rope)
    return model.with_attention(scale=parsed.query_pre_attn_scalar**-0.5).with_zero_centred_norms()


def _wrapped_gemma3(config: dict[str, Any]) -> Architecture:
    # transformers applies this cap to the text model alone, and ignores it in the wrapper.
    refuse_if_used({"final_logit_softcapping": config.get("final_logit_softcapping")})
    return gemma3(config)


def gemma4(config: dict[str, Any]) -> Architecture:
    """Read the configuration of Gemma 4's text model."""
    config = GEMMA_4_DEFAULTS | config | {"sliding_window_pattern": 6}
    parsed = _Gemma4Config.model_validate(config)
    refuse_if_used(
        {
            "embeddings for each layer": config.get("hidden_size_per_layer_input", 256),
            "layers that share their keys and values": config.get("num_kv_shared_layers"),
            "bidirectional attention": config.get("use_bidirectional_attention") == "all",
            "attention_bias": config.get("attention_bias"),
            "rope_scaling": config.get("rope_scaling"),
        }
    )
    model = _gemma(config, parsed)
    sliding = _sliding_layers(model, parsed) - {len(model.layers) - 1}  # the last layer never slides
    full = set(range(len(model.layers))) - sliding
    ropes = parsed.rope_parameters or GEMMA_4_ROPES
    model = _with_ropes_and_window(model, parsed, sliding, ropes.sliding_attention, ropes.full_attention)
    model = model.with_attention(scale=1.0, has_value_norm=True)
    if parsed.attention_k_eq_v:
        model = model.with_attention(full, qkv_modules=("q_proj", "k_proj"))
    for index, sizes in _sizes_by_layer(parsed, full).items():
        model = model.with_attention({index}, **sizes)
    model = model.with_layers(lambda layer: replace(layer, has_scalar=True))
    if not parsed.enable_moe_block:
        return model
    experts = _ExpertConfig.model_validate(config)
    moe = MoE(
        num_experts=experts.num_experts,
        top_k=experts.top_k_experts,
        expert_width=experts.moe_intermediate_size,
        normalize=True,
        activation="gelu",
        module="",
        router_module="router.proj",
    )
    return model.with_ffn(
        ParallelFFN(MLP(parsed.intermediate_size, activation="gelu"), moe, model.norm.norm_epsilon)
    )


def _gemma(config: dict[str, Any], parsed: _Config) -> Architecture:
    """Read what the two generations share."""
    refuse_if_used({f"hidden_activation {parsed.hidden_activation!r}": parsed.hidden_activation != GELU})
    model = llama(config | NOT_LLAMAS)
    epsilon = model.norm.norm_epsilon
    model = model.with_layers(
        lambda layer: replace(
            layer,
            mixer_post_norm=Norm("post_attention_layernorm", epsilon),
            ffn_norm=Norm("pre_feedforward_layernorm", epsilon),
            ffn=MLP(parsed.intermediate_size, activation="gelu"),
            ffn_post_norm=Norm("post_feedforward_layernorm", epsilon),
        )
    )
    multipliers = Multipliers(normalizer=model.hidden_size**0.5, logit_cap=parsed.final_logit_softcapping)
    return replace(model, multipliers=multipliers).with_attention(qk_norm_epsilon=epsilon)


def _sliding_layers(model: Architecture, parsed: _Config) -> set[int]:
    if parsed.layer_types is not None:
        return layers_of_type(SLIDING_ATTENTION, parsed.layer_types, model)
    return {index for index in range(len(model.layers)) if (index + 1) % parsed.sliding_window_pattern}


def _with_ropes_and_window(
    model: Architecture,
    parsed: _Config,
    sliding: set[int],
    local_rope: dict[str, Any] | None,
    global_rope: dict[str, Any] | None,
) -> Architecture:
    for indices, fields in ((None, global_rope), (sliding, local_rope)):
        if fields is None or "rope_theta" not in fields:
            raise ValueError("rope_parameters needs a rope_theta for both types of layer")
        rope = read_rope({"rope_parameters": fields, "max_position_embeddings": model.context_length})
        refuse_if_used(
            {
                f"RoPE type {rope.rope_type!r}": rope.rope_type not in (*ROPE_TYPES, PROPORTIONAL),
                "partial_rotary_factor": rope.partial_rotary_factor != 1 and rope.rope_type != PROPORTIONAL,
            }
        )
        model = model.with_attention(indices, rope=rope)
    return model.with_window(parsed.sliding_window, sliding)


def _sizes_by_layer(parsed: _Gemma4Config, full: set[int]) -> dict[int, dict[str, Any]]:
    """Return the fields of `GQA` in which some layers differ. Configurations have two ways to give them."""
    by_layer = parsed.per_layer_config
    if by_layer is None:
        sizes = {"head_dim": parsed.global_head_dim}
        if parsed.attention_k_eq_v and parsed.num_global_key_value_heads:
            sizes["num_key_value_heads"] = parsed.num_global_key_value_heads
        by_layer = dict.fromkeys(full, sizes)
    fields = {"head_dim": "head_dim", "num_key_value_heads": "kv_heads"}
    refuse_if_used({f"{key} by layer": key not in fields for sizes in by_layer.values() for key in sizes})
    return {index: {fields[key]: size for key, size in sizes.items()} for index, sizes in by_layer.items()}


FAMILIES = [
    Family("gemma3_text", "Gemma3ForCausalLM", gemma3),
    Family(
        "gemma3",
        "Gemma3ForConditionalGeneration",
        wrapped(_wrapped_gemma3, ("gemma3_text",), is_tied=True, is_nested=True),
    ),
    Family("gemma4_text", "Gemma4ForCausalLM", gemma4),
    Family("gemma4", "Gemma4ForConditionalGeneration", wrapped(gemma4, ("gemma4_text",), is_tied=True)),
]
