"""Llama, of which most other families are variants."""

from typing import Any

from pydantic import BaseModel, PositiveFloat, PositiveInt

from nibbleflow.models.architecture import Architecture, Count, Family, LayerSpec, refuse_if_used
from nibbleflow.models.parts.attention import GQA
from nibbleflow.models.parts.mlp import MLP
from nibbleflow.models.parts.norm import Norm
from nibbleflow.models.parts.rope import Rope

SCALED_ROPE_TYPES = ("linear", "llama3", "yarn")
ROPE_TYPES = ("default", *SCALED_ROPE_TYPES)
FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"
ROPE_BASICS = ("rope_theta", "partial_rotary_factor")


class _Config(BaseModel):
    """Llama's keys, with transformers' defaults. A variant puts its own defaults into the dictionary."""

    vocab_size: PositiveInt = 32_000
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11_008
    num_hidden_layers: Count = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None


class _WindowConfig(BaseModel):
    sliding_window: PositiveInt | None = None


def llama(config: dict[str, Any], has_partial_rope: bool = False) -> Architecture:
    """Read a Llama configuration. Only some of its variants honour `partial_rotary_factor`."""
    parsed = _Config.model_validate(config)
    rope = read_rope(config)
    refuse_if_used(
        {
            f"hidden_act {parsed.hidden_act!r}": parsed.hidden_act != "silu",
            "mlp_bias": parsed.mlp_bias,
            f"RoPE type {rope.rope_type!r}": rope.rope_type not in ROPE_TYPES,
            "partial_rotary_factor": rope.partial_rotary_factor != 1 and not has_partial_rope,
        }
    )
    attention = GQA(
        heads=parsed.num_attention_heads,
        kv_heads=parsed.num_key_value_heads or parsed.num_attention_heads,
        head_dim=parsed.head_dim or parsed.hidden_size // parsed.num_attention_heads,
        rope=rope,
        qkv_bias=parsed.attention_bias,
        output_bias=parsed.attention_bias,
    )
    layer = LayerSpec(
        mixer_norm=Norm("input_layernorm", parsed.rms_norm_eps),
        mixer=attention,
        ffn_norm=Norm("post_attention_layernorm", parsed.rms_norm_eps),
        ffn=MLP(parsed.intermediate_size),
    )
    return Architecture(
        vocab_size=parsed.vocab_size,
        hidden_size=parsed.hidden_size,
        context_length=parsed.max_position_embeddings,
        tied_head=parsed.tie_word_embeddings,
        layers=(layer,) * parsed.num_hidden_layers,
        norm=Norm("model.norm", parsed.rms_norm_eps),
    )


def read_window(config: dict[str, Any]) -> int | None:
    """Read `sliding_window`."""
    return _WindowConfig.model_validate(config).sliding_window


def layers_of_type(layer_type: str, layer_types: list[str], model: Architecture) -> set[int]:
    """Return the indices of the layers to which `layer_types` gives this type."""
    if len(layer_types) != len(model.layers):
        raise ValueError("layer_types must have an entry for every layer")
    unknown = set(layer_types) - {layer_type, FULL_ATTENTION}
    refuse_if_used({f"layers of type {other!r}": True for other in sorted(unknown)})
    return {index for index, each in enumerate(layer_types) if each == layer_type}


def read_rope(config: dict[str, Any]) -> Rope:
    """Read RoPE's parameters, which older configurations keep at the top and newer in `rope_parameters`."""
    parsed = _Config.model_validate(config)
    # `rope_scaling` is added to configurations of either kind, and must not cost them their theta.
    fields: dict[str, Any] = {}
    for section in (config, parsed.rope_parameters or {}):
        fields |= {key: section[key] for key in ROPE_BASICS if section.get(key)}
    scaling = parsed.rope_scaling or parsed.rope_parameters or {}
    fields |= {key: value for key, value in scaling.items() if value is not None}
    if original_context := config.get("original_max_position_embeddings"):  # transformers prefers this one
        fields["original_max_position_embeddings"] = original_context
    rope = Rope.model_validate(fields)
    if "factor" in fields or rope.rope_type not in SCALED_ROPE_TYPES:
        return rope
    if rope.rope_type != "yarn":
        raise ValueError(f"RoPE of type {rope.rope_type!r} needs a factor")
    context = parsed.max_position_embeddings
    return rope.model_copy(update={"factor": context / (rope.original_max_position_embeddings or context)})


def rope_lost_to_scaling(config: dict[str, Any]) -> dict[str, Any]:
    """Return what transformers forgets of `rope_parameters` when there is a `rope_scaling` too."""
    scaling = config.get("rope_scaling")
    parameters = config.get("rope_parameters")
    if not (scaling and isinstance(scaling, dict) and isinstance(parameters, dict)):
        return {}
    given = {key: parameters[key] for key in ROPE_BASICS if parameters.get(key)}
    return {key: value for key, value in given.items() if key not in scaling and config.get(key) != value}


FAMILIES = [Family("llama", "LlamaForCausalLM", llama)]
