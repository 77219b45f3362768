"""GPT-2: LayerNorm, learned positions, GELU, and projections that are stored transposed."""

from functools import partial
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt

from nibbleflow.models.architecture import Architecture, Count, Family, LayerSpec, ModuleNames, refuse_if_used
from nibbleflow.models.parts.attention import GQA
from nibbleflow.models.parts.mlp import MLP
from nibbleflow.models.parts.norm import Norm

NAMES = ModuleNames(
    embedding="transformer.wte",
    positions="transformer.wpe",
    layer="transformer.h.{}",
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
    attention = GQA(
        heads=parsed.n_head,
        kv_heads=parsed.n_head,
        head_dim=parsed.n_embd // parsed.n_head,
        rope=None,
        qkv_bias=True,
        output_bias=True,
        scale=None if parsed.scale_attn_weights else 1.0,
        module="attn",
        qkv_modules=("c_attn",),
        output_module="c_proj",
    )
    width = parsed.n_inner or 4 * parsed.n_embd
    mlp = MLP(width, is_gated=False, has_bias=True, gate_up_modules=("c_fc",), down_module="c_proj")
    norm = partial(Norm, norm_epsilon=parsed.layer_norm_epsilon, is_layer_norm=True)
    return Architecture(
        vocab_size=parsed.vocab_size,
        hidden_size=parsed.n_embd,
        context_length=parsed.n_positions,
        tied_head=parsed.tie_word_embeddings,
        layers=(LayerSpec(norm("ln_1"), attention, norm("ln_2"), mlp),) * parsed.n_layer,
        norm=norm("transformer.ln_f"),
        transposed=True,
        names=NAMES,
    )


FAMILIES = [Family("gpt2", "GPT2LMHeadModel", gpt2)]
