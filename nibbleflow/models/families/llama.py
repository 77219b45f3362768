"""Llama, of which most other families are variants."""

from typing import Any

from pydantic import BaseModel, PositiveFloat, PositiveInt

from nibbleflow.models.architecture import Architecture, Count, Family, Rope, refuse_if_used

ROPE_TYPES = ("default", "linear", "llama3", "yarn")
ROPE_BASICS = ("rope_theta", "partial_rotary_factor")


class _Config(BaseModel):
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: Count
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = False
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None


def llama(config: dict[str, Any]) -> Architecture:
    read = _Config.model_validate(config)
    # `rope_scaling` is added to configurations of either spelling, and must not cost them their theta.
    basics = {
        key: at[key] for at in (config, read.rope_parameters or {}) for key in ROPE_BASICS if at.get(key)
    }
    scaling = {k: v for k, v in (read.rope_scaling or read.rope_parameters or {}).items() if v is not None}
    rope = Rope.model_validate(basics | scaling)
    refuse_if_used(
        {
            f"hidden_act {read.hidden_act!r}": read.hidden_act != "silu",
            "mlp_bias": read.mlp_bias,
            "sliding-window attention": read.use_sliding_window,
            f"RoPE type {rope.rope_type!r}": rope.rope_type not in ROPE_TYPES,
            "partial_rotary_factor": rope.partial_rotary_factor != 1,
        }
    )
    return Architecture(
        vocab_size=read.vocab_size,
        hidden_size=read.hidden_size,
        layers=read.num_hidden_layers,
        heads=read.num_attention_heads,
        kv_heads=read.num_key_value_heads or read.num_attention_heads,
        head_dim=read.head_dim or read.hidden_size // read.num_attention_heads,
        mlp_width=read.intermediate_size,
        norm_epsilon=read.rms_norm_eps,
        context_length=read.max_position_embeddings,
        rope=rope,
        tied_head=read.tie_word_embeddings,
        qkv_bias=read.attention_bias,
        output_bias=read.attention_bias,
    )


FAMILIES = [Family("llama", "LlamaForCausalLM", llama)]
