"""GPT-2: LayerNorm, learned positions, GELU, and projections that are stored transposed."""

from typing import Any

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt

from nibbleflow.models.architecture import Architecture, Count, Family, ModuleNames, refuse_if_used

NAMES = ModuleNames(
    embedding="transformer.wte",
    positions="transformer.wpe",
    norm="transformer.ln_f",
    layer="transformer.h.{}",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    output="attn.c_proj",
    mlp_norm="ln_2",
    gate_up=("c_fc",),
    down="c_proj",
    optional_prefix="transformer.",
    ignored=r".*\.attn\.(masked_)?bias",  # the causal mask
)


class _Config(BaseModel):
    vocab_size: PositiveInt = 50257
    n_positions: PositiveInt = Field(
        1024, validation_alias=AliasChoices("max_position_embeddings", "n_positions")
    )
    n_embd: PositiveInt = Field(768, validation_alias=AliasChoices("hidden_size", "n_embd"))
    n_layer: Count = Field(12, validation_alias=AliasChoices("num_hidden_layers", "n_layer"))
    n_head: PositiveInt = Field(12, validation_alias=AliasChoices("num_attention_heads", "n_head"))
    n_inner: PositiveInt | None = None
    layer_norm_epsilon: PositiveFloat = 1e-5
    activation_function: str = "gelu_new"
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True


def gpt2(config: dict[str, Any]) -> Architecture:
    """Read a GPT-2 configuration."""
    parsed = _Config.model_validate(config)
    is_tanh_gelu = parsed.activation_function in ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
    refuse_if_used(
        {
            f"activation_function {parsed.activation_function!r}": not is_tanh_gelu,
            "scale_attn_by_inverse_layer_idx": parsed.scale_attn_by_inverse_layer_idx,
        }
    )
    return Architecture(
        vocab_size=parsed.vocab_size,
        hidden_size=parsed.n_embd,
        layers=parsed.n_layer,
        heads=parsed.n_head,
        kv_heads=parsed.n_head,
        head_dim=parsed.n_embd // parsed.n_head,
        mlp_width=parsed.n_inner or 4 * parsed.n_embd,
        norm_epsilon=parsed.layer_norm_epsilon,
        context_length=parsed.n_positions,
        rope=None,
        tied_head=parsed.tie_word_embeddings,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        layer_norm=True,
        transposed=True,
        attention_multiplier=None if parsed.scale_attn_weights else 1.0,
        names=NAMES,
    )


FAMILIES = [Family("gpt2", "GPT2LMHeadModel", gpt2)]
