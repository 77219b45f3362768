"""DeepSeek-V2 and V3, and Kimi-K2, which is a V3: latent attention, shared experts and grouped routing."""

from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from nibbleflow.models.architecture import Architecture, Count, Family, refuse_if_used
from nibbleflow.models.families.llama import llama, read_rope
from nibbleflow.models.multimodal import wrapped
from nibbleflow.models.parts.mla import MLA
from nibbleflow.models.parts.mlp import MLP
from nibbleflow.models.parts.moe import GroupedRouting, MoE

V2_DEFAULTS = {
    "vocab_size": 102_400,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "moe_intermediate_size": 1407,
}
V3_DEFAULTS = {
    "vocab_size": 129_280,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 8,
    "first_k_dense_replace": 3,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
    "num_mtp_layers": 1,
}
# When transformers saves this wrapper, it gives the text model's layers the name of the tower's.
KIMI_MOVES = (("language_model.model.layers.", "language_model.model.blocks."),)
PUBLISHED_DEPTHS = (61,)  # in layers


class _Config(BaseModel):
    num_attention_heads: PositiveInt = 32
    q_lora_rank: PositiveInt | None = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    rope_interleave: bool | None = True
    n_routed_experts: Count = Field(
        validation_alias=AliasChoices("num_local_experts", "num_experts", "n_routed_experts")
    )
    n_shared_experts: NonNegativeInt | None
    moe_intermediate_size: PositiveInt
    num_experts_per_tok: PositiveInt
    first_k_dense_replace: NonNegativeInt = 0
    n_group: PositiveInt | None = None
    topk_group: PositiveInt | None = None
    routed_scaling_factor: PositiveFloat = 1.0
    norm_topk_prob: bool | None = False
    num_mtp_layers: int = Field(
        0, ge=0, le=16, validation_alias=AliasChoices("num_nextn_predict_layers", "num_mtp_layers")
    )


def deepseek_v2(config: dict[str, Any]) -> Architecture:
    """Read a DeepSeek-V2 configuration, whose router takes a softmax."""
    config = V2_DEFAULTS | config | {"rope_interleave": True}
    parsed = _Config.model_validate(config)
    method = config.get("topk_method", "greedy")
    refuse_if_used(
        {
            f"topk_method {method!r}": method not in ("greedy", "group_limited_greedy"),
            "norm_topk_prob": parsed.norm_topk_prob,  # transformers ignores it, and DeepSeek's code does not
        }
    )
    if method == "greedy":
        parsed = parsed.model_copy(update={"n_group": None, "topk_group": None})
    return _deepseek(config, parsed, "softmax")


def deepseek_v3(config: dict[str, Any]) -> Architecture:
    """Read a DeepSeek-V3 configuration, whose router takes a sigmoid."""
    config = V3_DEFAULTS | config
    return _deepseek(config, _Config.model_validate(config), "sigmoid")


def _deepseek(config: dict[str, Any], parsed: _Config, scoring: str) -> Architecture:
    refuse_if_used(
        {
            "attention_bias": config.get("attention_bias"),
            "moe_layer_freq": config.get("moe_layer_freq", 1) != 1,
            f"scoring_func {config.get('scoring_func')!r}": config.get("scoring_func", scoring) != scoring,
            "no shared expert": not parsed.n_shared_experts,
        }
    )
    routing = GroupedRouting(parsed.n_group or 1, parsed.topk_group or 1, parsed.routed_scaling_factor)
    if scoring == "softmax":
        routing = replace(routing, bias_suffix=None)
    moe = MoE(
        num_experts=parsed.n_routed_experts,
        top_k=parsed.num_experts_per_tok,
        expert_width=parsed.moe_intermediate_size,
        normalize=bool(parsed.norm_topk_prob),
        routing=routing,
        shared=MLP(
            parsed.moe_intermediate_size * (parsed.n_shared_experts or 0), module="mlp.shared_experts"
        ),
    )
    model = llama(config).with_mixer(_read_attention(config, parsed))
    num_layers = len(model.layers)
    model = model.ignoring_mtp_layers(parsed.num_mtp_layers, PUBLISHED_DEPTHS)
    return model.with_ffn(moe, range(parsed.first_k_dense_replace, num_layers))


def _read_attention(config: dict[str, Any], parsed: _Config) -> MLA:
    rope = read_rope(config)
    scale = (parsed.qk_nope_head_dim + parsed.qk_rope_head_dim) ** -0.5
    if rope.rope_type != "default" and rope.mscale_all_dim:
        scale *= rope.magnitude(rope.mscale_all_dim) ** 2
    return MLA(
        heads=parsed.num_attention_heads,
        q_lora_rank=parsed.q_lora_rank,
        kv_lora_rank=parsed.kv_lora_rank,
        qk_nope_head_dim=parsed.qk_nope_head_dim,
        qk_rope_head_dim=parsed.qk_rope_head_dim,
        v_head_dim=parsed.v_head_dim,
        rope=rope,
        rope_interleave=bool(parsed.rope_interleave),
        scale=scale,
    )


FAMILIES = [
    Family("deepseek_v2", "DeepseekV2ForCausalLM", deepseek_v2),
    Family("deepseek_v3", "DeepseekV3ForCausalLM", deepseek_v3),
    Family("kimi_k2", "DeepseekV3ForCausalLM", deepseek_v3),
    Family(
        "kimi_k25",
        "KimiK25ForConditionalGeneration",
        wrapped(deepseek_v3, ("deepseek_v3", "kimi_k2"), is_tied=True, is_nested=True, moves=KIMI_MOVES),
        ("Kimi_K25ForConditionalGeneration",),
    ),
]
