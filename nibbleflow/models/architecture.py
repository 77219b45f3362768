"""The facts that fix a model's shape and arithmetic. `families` reads them from config.json."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt

from nibbleflow.errors import NotBuiltInError

Count = Annotated[int, Field(gt=0, le=1024)]  # of layers or experts, each of which costs work to list


class Rope(BaseModel, frozen=True):
    """The parameters of rotary position embeddings, under their names in config.json."""

    rope_type: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: PositiveFloat = 10_000.0
    partial_rotary_factor: float = 1.0
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt | None = None
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    attention_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True


@dataclass(frozen=True)
class Experts:
    """The shape and routing of a model's mixture-of-experts layers."""

    count: int
    per_token: int  # the k of top-k
    width: int  # each expert's intermediate size
    normalize: bool  # whether a token's top-k weights are scaled to sum to one
    layers: tuple[int, ...]  # the layers that have experts
    module: str = "mlp"
    router: str = "gate"


class ModuleNames(NamedTuple):
    """The names of a checkpoint's modules. Those from `attention_norm` on lie within `layer`."""

    embedding: str = "model.embed_tokens"
    positions: str | None = None  # a learned table, which takes the place of RoPE
    norm: str = "model.norm"
    layer: str = "model.layers.{}"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one, fused
    output: str = "self_attn.o_proj"
    qk_norm: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    mlp_norm: str = "post_attention_layernorm"
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")  # within `mlp` or an expert; one alone takes GELU
    down: str = "down_proj"
    optional_prefix: str = ""  # missing from the names if the model was saved without its head
    ignored: str = r".*\.rotary_emb\.inv_freq|mtp\..*"  # buffers that some writers store


@dataclass(frozen=True)
class Architecture:
    """A decoder-only model's shape and arithmetic, in terms that all families share."""

    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    norm_epsilon: float
    context_length: int
    rope: Rope | None
    tied_head: bool
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool = False
    experts: Experts | None = None
    embedding_multiplier: float = 1.0
    attention_multiplier: float | None = None
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0
    layer_norm: bool = False  # centred and with a bias, where the default is RMSNorm
    mlp_bias: bool = False
    transposed: bool = False  # unquantized projections are stored as [inputs, outputs]
    window: int | None = None  # the sliding window; the context is capped to it
    names: ModuleNames = ModuleNames()  # noqa: RUF009
    name: str = ""  # transformers' class
    model_type: str = ""

    @property
    def gated(self) -> bool:
        """Whether the MLP is SwiGLU, and not GELU."""
        return len(self.names.gate_up) == 2

    @property
    def attention_scale(self) -> float:
        return self.attention_multiplier or self.head_dim**-0.5

    @property
    def embedding_gain(self) -> float:
        """The factor on the embeddings.

        The residual stream is kept divided by `residual_multiplier`, so that layers simply add to it.
        """
        return self.embedding_multiplier / self.residual_multiplier

    @property
    def residual_epsilon(self) -> float:
        """The norms' epsilon, for a residual stream that is kept divided by `residual_multiplier`."""
        return self.norm_epsilon / self.residual_multiplier**2

    @property
    def usable_context(self) -> int:
        """The longest context that can be served, given YaRN and the sliding window.

        YaRN is switched on by adding it to a configuration, often with the old length left in place.
        """
        context = self.context_length
        if self.rope and self.rope.rope_type == "yarn":
            trained_context = self.rope.original_max_position_embeddings or context
            context = max(context, int(trained_context * self.rope.factor))
        return min(context, self.window or context)

    def experts_in(self, layer: int) -> Experts | None:
        """Return the layer's experts, or None if its MLP is dense."""
        return self.experts if self.experts and layer in self.experts.layers else None


class Family(NamedTuple):
    """A `model_type`, and the function that reads its configuration."""

    model_type: str
    name: str  # transformers' class
    read: Callable[[dict[str, Any]], Architecture]  # takes config.json


def refuse_if_used(features: Mapping[str, object]) -> None:
    """Raise NotBuiltInError that names each feature whose value is true."""
    if used := [feature for feature, is_used in features.items() if is_used]:
        raise NotBuiltInError(
            f"config.json uses {' and '.join(used)}, which the built-in engine does not support."
        )
