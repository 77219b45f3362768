"""Reads config.json into the facts that fix a model's shape and arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt

from nibbleflow.errors import UnsupportedError

ROPE_TYPES = ("default", "linear", "llama3", "yarn")


class Rope(BaseModel, frozen=True):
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
    count: int
    per_token: int
    width: int
    normalize: bool
    layers: tuple[int, ...]
    module: str = "mlp"
    router: str = "gate"


@dataclass(frozen=True)
class Architecture:
    name: str
    model_type: str
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    norm_epsilon: float
    context_length: int
    rope: Rope
    tied_head: bool
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool = False
    experts: Experts | None = None
    embedding_multiplier: float = 1.0
    attention_multiplier: float | None = None
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0

    @property
    def attention_scale(self) -> float:
        return self.attention_multiplier or self.head_dim**-0.5

    @property
    def embedding_gain(self) -> float:
        """The residual stream is kept divided by `residual_multiplier`, so that layers simply add to it."""
        return self.embedding_multiplier / self.residual_multiplier

    @property
    def residual_epsilon(self) -> float:
        return self.norm_epsilon / self.residual_multiplier**2

    @property
    def usable_context(self) -> int:
        """YaRN is switched on by adding it to a configuration, often with the old length left in place."""
        if self.rope.rope_type != "yarn":
            return self.context_length
        trained = self.rope.original_max_position_embeddings or self.context_length
        return max(self.context_length, int(trained * self.rope.factor))

    def experts_in(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer in self.experts.layers else None


class _Config(BaseModel):
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: Annotated[int, Field(gt=0, le=1024)]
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


class _ExpertConfig(BaseModel):
    num_experts: int = Field(gt=0, le=1024, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None


class _GraniteConfig(BaseModel):
    num_local_experts: int = Field(gt=0, le=1024)
    num_experts_per_tok: PositiveInt
    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0


def _llama(config: dict[str, Any]) -> Architecture:
    read = _Config.model_validate(config)
    older = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key)}
    scaling = {k: v for k, v in (read.rope_scaling or read.rope_parameters or {}).items() if v is not None}
    rope = Rope.model_validate(older | scaling)
    lacking = {
        f"hidden_act {read.hidden_act!r}": read.hidden_act != "silu",
        "mlp_bias": read.mlp_bias,
        "sliding-window attention": read.use_sliding_window,
        f"RoPE type {rope.rope_type!r}": rope.rope_type not in ROPE_TYPES,
        "partial_rotary_factor": rope.partial_rotary_factor != 1,
    }
    if used := [feature for feature, is_used in lacking.items() if is_used]:
        raise UnsupportedError(f"config.json uses {' and '.join(used)}, which nibbleflow does not support.")
    return Architecture(
        name=FAMILY_NAMES[config["model_type"]],
        model_type=config["model_type"],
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


def _qwen2(config: dict[str, Any]) -> Architecture:
    return replace(_llama(config), qkv_bias=True, output_bias=False)


def _qwen3(config: dict[str, Any]) -> Architecture:
    return replace(_llama({"head_dim": 128} | config), qk_norm=True)


def _qwen3_moe(config: dict[str, Any]) -> Architecture:
    dense, read = _llama(config), _ExpertConfig.model_validate(config)
    sparse = range(read.decoder_sparse_step - 1, dense.layers, read.decoder_sparse_step)
    experts = Experts(
        count=read.num_experts,
        per_token=read.num_experts_per_tok,
        width=read.moe_intermediate_size,
        normalize=read.norm_topk_prob,
        layers=tuple(layer for layer in sparse if layer not in (read.mlp_only_layers or ())),
    )
    return replace(dense, qk_norm=True, experts=experts)


def _granite_moe(config: dict[str, Any]) -> Architecture:
    dense, read = _llama(config), _GraniteConfig.model_validate(config).model_dump()
    count, per_token = read.pop("num_local_experts"), read.pop("num_experts_per_tok")
    layers = tuple(range(dense.layers))
    experts = Experts(count, per_token, dense.mlp_width, True, layers, "block_sparse_moe", "router.layer")
    return replace(dense, experts=experts, **read)


FAMILIES: dict[str, tuple[str, Callable[[dict[str, Any]], Architecture]]] = {
    "llama": ("LlamaForCausalLM", _llama),
    "qwen2": ("Qwen2ForCausalLM", _qwen2),
    "qwen3": ("Qwen3ForCausalLM", _qwen3),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _qwen3_moe),
    "granitemoe": ("GraniteMoeForCausalLM", _granite_moe),
}
FAMILY_NAMES = {model_type: name for model_type, (name, _) in FAMILIES.items()}


def read_architecture(config: dict[str, Any]) -> Architecture:
    """Raises ValueError for a malformed configuration and UnsupportedError for a foreign one."""
    model_type, classes = config.get("model_type"), config.get("architectures") or []
    if not isinstance(model_type, str) or not isinstance(classes, list):
        raise ValueError("model_type must be a string and architectures a list")
    if model_type not in FAMILIES or (classes and FAMILY_NAMES[model_type] not in classes):
        found = ", ".join(map(str, classes)) or model_type
        raise UnsupportedError(
            f"Architecture {found} (model_type {model_type!r}) is not supported. "
            f"nibbleflow runs {', '.join(FAMILY_NAMES.values())}."
        )
    architecture = FAMILIES[model_type][1](config)
    if architecture.heads % architecture.kv_heads:
        raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
    if architecture.head_dim % 2 or not architecture.head_dim:
        raise ValueError("head_dim must be even")
    if architecture.experts and architecture.experts.per_token > architecture.experts.count:
        raise ValueError("num_experts_per_tok exceeds the number of experts")
    return architecture
