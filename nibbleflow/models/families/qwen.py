"""The families Qwen2, Qwen3 and Qwen3-MoE."""

from typing import Any

from pydantic import AliasChoices, BaseModel, Field, PositiveInt

from nibbleflow.models.architecture import Architecture, Count, Family
from nibbleflow.models.families.llama import SLIDING_ATTENTION, layers_of_type, llama
from nibbleflow.models.parts.moe import MoE

DENSE_DEFAULTS = {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
}
MOE_DEFAULTS = DENSE_DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
}


class _WindowConfig(BaseModel):
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: int = 28  # the layers from this one on slide
    layer_types: list[str] | None = None


class _ExpertConfig(BaseModel):
    num_experts: Count = Field(128, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None


def qwen2(config: dict[str, Any]) -> Architecture:
    """Read a Qwen2 configuration: Llama with a bias on Q, K and V."""
    return _qwen(DENSE_DEFAULTS | config).with_attention(qkv_bias=True, output_bias=False)


def qwen3(config: dict[str, Any]) -> Architecture:
    """Read a Qwen3 configuration: Llama with QK-norm."""
    return _with_qk_norm(_qwen(DENSE_DEFAULTS | {"head_dim": 128} | config))


def qwen3_moe(config: dict[str, Any]) -> Architecture:
    """Read a Qwen3-MoE configuration, which has QK-norm, and experts in some or all layers."""
    all_slide_or_none = {"max_window_layers": 0, "layer_types": None}
    dense = _with_qk_norm(_qwen(MOE_DEFAULTS | config | all_slide_or_none))
    parsed = _ExpertConfig.model_validate(config)
    sparse_layers = range(parsed.decoder_sparse_step - 1, len(dense.layers), parsed.decoder_sparse_step)
    moe = MoE(
        num_experts=parsed.num_experts,
        top_k=parsed.num_experts_per_tok,
        expert_width=parsed.moe_intermediate_size,
        normalize=parsed.norm_topk_prob,
    )
    return dense.with_ffn(moe, set(sparse_layers).difference(parsed.mlp_only_layers or ()))


def _with_qk_norm(model: Architecture) -> Architecture:
    return model.with_attention(qk_norm_epsilon=model.norm.norm_epsilon)


def _qwen(config: dict[str, Any]) -> Architecture:
    """Read what the three families share."""
    model = llama(config | {"mlp_bias": False})
    parsed = _WindowConfig.model_validate(config)
    if not parsed.use_sliding_window:
        return model
    if parsed.layer_types is None:
        sliding = set(range(parsed.max_window_layers, len(model.layers)))
    else:
        sliding = layers_of_type(SLIDING_ATTENTION, parsed.layer_types, model)
    return model.with_window(parsed.sliding_window, sliding)


FAMILIES = [
    Family("qwen2", "Qwen2ForCausalLM", qwen2),
    Family("qwen3", "Qwen3ForCausalLM", qwen3),
    Family("qwen3_moe", "Qwen3MoeForCausalLM", qwen3_moe),
]
