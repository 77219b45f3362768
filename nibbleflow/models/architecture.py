"""A model as a list of layers, each made of parts. `families` reads it from config.json."""

import re
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field

from nibbleflow.errors import NotBuiltInError, UnsupportedError
from nibbleflow.models.caches import AttentionShape, StateShape
from nibbleflow.models.parameters import HEAD, Parameter, Site
from nibbleflow.models.parts.attention import GQA
from nibbleflow.models.parts.delta_net import GatedDeltaNet
from nibbleflow.models.parts.mla import MLA
from nibbleflow.models.parts.mlp import MLP
from nibbleflow.models.parts.moe import MoE
from nibbleflow.models.parts.norm import Norm
from nibbleflow.models.parts.parallel_ffn import ParallelFFN
from nibbleflow.models.sharding import WHOLE, Rank

Count = Annotated[int, Field(gt=0, le=1024)]  # of layers or experts, each of which costs work to list
VALUE_HEAD = r"(\w+\.)?(v_head|value_head|score)\..*"  # which PPO's trainers save beside the model
MTP_PREFIX = "mtp."  # of the parameters that an MTP layer has beyond those of a decoder layer
Mixer = GQA | MLA | GatedDeltaNet
FeedForward = MLP | MoE | ParallelFFN


@dataclass(frozen=True)
class LayerSpec:
    """One decoder layer: a part that mixes tokens and a feed-forward part, each after its norm."""

    mixer_norm: Norm
    mixer: Mixer
    ffn_norm: Norm
    ffn: FeedForward
    mixer_post_norm: Norm | None = None  # of the part's output, before it joins the residual stream
    ffn_post_norm: Norm | None = None
    has_scalar: bool = False  # a stored factor on the residual stream, at the layer's end

    def parameters(self, site: Site) -> Iterator[Parameter]:
        yield from self.mixer_norm.parameters(site, "attention_norm")
        yield from self.mixer.parameters(site)
        if self.mixer_post_norm:
            yield from self.mixer_post_norm.parameters(site, "attention_post_norm")
        yield from self.ffn_norm.parameters(site, "mlp_norm")
        yield from self.ffn.parameters(site)
        if self.ffn_post_norm:
            yield from self.ffn_post_norm.parameters(site, "mlp_post_norm")
        if self.has_scalar:
            yield site.own().vector("scalar", {"": 1}, "layer_scalar")


@dataclass(frozen=True)
class ModuleNames:
    """The names of a checkpoint's modules outside its layers, and the names that it may also have."""

    embedding: str = "model.embed_tokens"
    positions: str | None = None  # a learned table, which takes the place of RoPE
    layer: str = "model.layers.{}"
    head: str = HEAD
    optional_prefix: str = ""  # missing from the names if the model was saved without its head
    # Buffers that some writers store.
    ignored: str = r".*\.rotary_emb\.inv_freq|mtp\..*"
    # Patterns in the names of transformers' model, each with what published checkpoints have instead.
    renames: tuple[tuple[str, str], ...] = ()
    # Prefixes in published checkpoints, each with what transformers' model has instead.
    moves: tuple[tuple[str, str], ...] = ()
    extra_layers: range = range(0)  # such as those for multi-token prediction, which are ignored
    mtp_norm: str = "shared_head.norm"  # the last norm of such a layer

    @property
    def unused(self) -> str:
        """A pattern for the stored tensors that the engine has no use for."""
        layers = (re.escape(self.layer.format(index)) + r"\..*" for index in self.extra_layers)
        return "|".join([self.ignored, VALUE_HEAD, *layers])

    def as_stored(self, name: str) -> str:
        """Return the name that a tensor has in this family's published checkpoints."""
        for stored, in_model in self.moves:
            if name.startswith(in_model):
                name = stored + name.removeprefix(in_model)
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name

    def spellings(self, module: str) -> list[str]:
        """List the names under which a quantizer may have declared a stored module."""
        moved = (new + module.removeprefix(old) for old, new in self.moves if module.startswith(old))
        return [module, *moved]


@dataclass(frozen=True)
class Multipliers:
    """Factors on the embeddings and on each part's output, and what is done to the logits."""

    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0  # a divisor
    normalizer: float = 1.0  # Gemma's factor on the embeddings, which is rounded to the activations' type
    logit_cap: float | None = None  # the limit that a tanh sets to the logits

    @property
    def embedding_gain(self) -> float:
        """The factor on the embeddings.

        The residual stream is kept divided by `residual_multiplier`, so that layers simply add to it.
        """
        return self.embedding_multiplier / self.residual_multiplier

    def epsilon_of(self, norm: Norm) -> float:
        """Return a norm's epsilon for a residual stream that is kept divided by `residual_multiplier`."""
        return norm.norm_epsilon / self.residual_multiplier**2


@dataclass(frozen=True)
class Architecture:
    """A decoder-only model: the embedding, the layers, a norm and the head."""

    vocab_size: int
    hidden_size: int
    context_length: int
    tied_head: bool
    layers: tuple[LayerSpec, ...]
    norm: Norm
    multipliers: Multipliers = Multipliers()
    transposed: bool = False  # unquantized projections are stored as [inputs, outputs]
    names: ModuleNames = ModuleNames()
    has_towers: bool = False  # for images or sound, which the engine leaves out
    has_mtp_layer: bool = False  # that is loaded. It is built like the last layer, and has the next index
    name: str = ""  # transformers' class
    model_type: str = ""

    def with_mixer(self, mixer: Mixer, indices: Container[int] | None = None) -> Self:
        """Return the same model with this mixer in the given layers, or in all."""
        return self.with_layers(lambda layer: replace(layer, mixer=mixer), indices)

    def with_attention(self, indices: Container[int] | None = None, **changes: Any) -> Self:
        """Return the same model with these fields of the attention changed in the given layers, or in all."""
        return self.with_layers(lambda layer: replace(layer, mixer=replace(layer.mixer, **changes)), indices)

    def with_window(self, window: int | None, indices: Container[int] | None = None) -> Self:
        """Return the same model with a sliding window in the given layers, or in all."""
        if window is None or window >= self.usable_context:  # it would never hide a token
            return self
        return self.with_attention(indices, window=window)

    def with_ffn(self, ffn: FeedForward, indices: Container[int] | None = None) -> Self:
        """Return the same model with this feed-forward part in the given layers, or in all."""
        return self.with_layers(lambda layer: replace(layer, ffn=ffn), indices)

    def ignoring_mtp_layers(self, count: int, published_depths: Container[int] = ()) -> Self:
        """Return the same model, but ignore stored layers for multi-token prediction after its last.

        At a published depth transformers ignores one such layer, even if none is declared.
        """
        depth = len(self.layers)
        count = count or int(depth in published_depths)
        return replace(self, names=replace(self.names, extra_layers=range(depth, depth + count)))

    def with_mtp_layer(self) -> Self:
        """Return the same model with its first layer for multi-token prediction no longer ignored."""
        names = self.names
        if not names.extra_layers:
            raise UnsupportedError(
                f"This {self.name} has no layer for multi-token prediction that the engine can run. "
                "Use --speculative-algorithm NGRAM."
            )
        layer = re.escape(names.layer.format(len(self.layers)))
        ignored = rf"{names.ignored}|{layer}\.(embed_tokens|shared_head\.head)\..*"  # copies of the model's
        names = replace(names, ignored=ignored, extra_layers=names.extra_layers[1:])
        return replace(self, names=names, has_mtp_layer=True)

    def with_zero_centred_norms(self) -> Self:
        """Return the same model with norms that multiply by one plus their weight."""

        def change(layer: LayerSpec) -> LayerSpec:
            norms = {name: part for name, part in vars(layer).items() if isinstance(part, Norm)}
            changes: dict[str, Any] = {
                name: replace(norm, is_zero_centred=True) for name, norm in norms.items()
            }
            return replace(layer, **changes)

        model = self.with_layers(change).with_attention(is_qk_norm_zero_centred=True)
        return replace(model, norm=replace(self.norm, is_zero_centred=True))

    def with_layers(
        self, change: Callable[[LayerSpec], LayerSpec], indices: Container[int] | None = None
    ) -> Self:
        """Return the same model with the given layers changed, or all."""
        layers = tuple(
            change(layer) if indices is None or index in indices else layer
            for index, layer in enumerate(self.layers)
        )
        return replace(self, layers=layers)

    @property
    def moe_layers(self) -> dict[int, MoE]:
        """The mixtures of experts, by the index of their layer."""
        parts = (
            layer.ffn.experts if isinstance(layer.ffn, ParallelFFN) else layer.ffn for layer in self.layers
        )
        return {index: part for index, part in enumerate(parts) if isinstance(part, MoE)}

    @property
    def attention_layers(self) -> dict[int, GQA | MLA]:
        """The mixers that use the paged cache, by the index of their layer."""
        layers = (*self.layers, self.layers[-1]) if self.has_mtp_layer else self.layers
        mixers = enumerate(layer.mixer for layer in layers)
        return {index: mixer for index, mixer in mixers if not isinstance(mixer, GatedDeltaNet)}

    @property
    def usable_context(self) -> int:
        """The longest context that can be served, given YaRN.

        YaRN is switched on by adding it to a configuration, often with the old length left in place.
        """
        context = self.context_length
        for rope in {mixer.rope for mixer in self.attention_layers.values()}:
            if rope and rope.rope_type == "yarn":
                trained_context = rope.original_max_position_embeddings or self.context_length
                context = max(context, int(trained_context * rope.factor))
        return context

    def paged_caches(self, rank: Rank = WHOLE) -> dict[int, AttentionShape]:
        """Return the shapes of the layers that cache something for each token, by their index."""
        return {index: mixer.cache(rank) for index, mixer in self.attention_layers.items()}

    def state_caches(self, rank: Rank = WHOLE) -> dict[int, StateShape]:
        """Return the shapes of the layers that keep a state for each request, by their index."""
        caches = enumerate(layer.mixer.cache(rank) for layer in self.layers)
        return {index: cache for index, cache in caches if isinstance(cache, StateShape)}

    def attention_shapes(self, rank: Rank = WHOLE) -> list[AttentionShape]:
        """List the kinds of attention. Each is planned once for a step, and serves all of its layers."""
        return list(dict.fromkeys(self.paged_caches(rank).values()))

    def parameters(self, rank: Rank = WHOLE) -> list[Parameter]:
        """List a rank's parameters in the order of the forward pass, in which files tend to hold them."""
        top = Site("", "", self.hidden_size, rank, self.transposed)
        vocabulary = rank.partition(self.vocab_size)
        row_slices = ((vocabulary,),) if rank.is_sharded else ()

        def by_token(name: str, module: str) -> Parameter:
            return Parameter(name, ((module, vocabulary.size),), self.hidden_size, row_slices=row_slices)

        parameters = [by_token("embedding", self.names.embedding)]
        if self.names.positions:
            parameters.append(
                Parameter("positions", ((self.names.positions, self.context_length),), self.hidden_size)
            )
        for index, layer in enumerate(self.layers):
            parameters += layer.parameters(top.within(self.names.layer.format(index), f"{index}."))
        parameters += self.norm.parameters(top, "norm")
        if not self.tied_head:
            parameters.append(replace(by_token("head", self.names.head), quantizable=True, stays_dense=True))
        return parameters + self.mtp_parameters(rank)

    def mtp_parameters(self, rank: Rank = WHOLE) -> list[Parameter]:
        """List a rank's parameters of the MTP layer, if that is loaded."""
        if not self.has_mtp_layer:
            return []
        index = len(self.layers)
        top = Site("", "", self.hidden_size, rank)
        site = top.within(self.names.layer.format(index), MTP_PREFIX)
        norms = {"embedding_norm": "enorm", "hidden_norm": "hnorm", "norm": self.names.mtp_norm}
        return [
            *(site.vector(name, {module: self.hidden_size}) for name, module in norms.items()),
            replace(site.vector("projection", {"eh_proj": self.hidden_size}), columns=2 * self.hidden_size),
            *self.layers[-1].parameters(top.within(self.names.layer.format(index), f"{index}.")),
        ]


class Family(NamedTuple):
    """A `model_type`, and the function that reads its configuration."""

    model_type: str
    name: str  # transformers' class
    read: Callable[[dict[str, Any]], Architecture]  # takes config.json
    other_names: tuple[str, ...] = ()  # of classes that share the `model_type`


def refuse_if_used(features: Mapping[str, object]) -> None:
    """Raise NotBuiltInError that names each feature whose value is true."""
    if used := [feature for feature, is_used in features.items() if is_used]:
        raise NotBuiltInError(
            f"config.json uses {' and '.join(used)}, which the built-in engine does not support."
        )


def require_causal(config: Mapping[str, Any]) -> None:
    """Raise NotBuiltInError for the switch by which transformers makes any model bidirectional."""
    refuse_if_used({"is_causal: false": config.get("is_causal") is False})
