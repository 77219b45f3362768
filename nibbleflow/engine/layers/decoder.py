"""The decoder that every family is a variant of."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from nibbleflow.engine.parallel.group import TensorParallelGroup
from nibbleflow.engine.weights.sharding import ModelShard
from nibbleflow.formats.quantization import INPUT_SCALE
from nibbleflow.kernels.activation import gelu
from nibbleflow.kernels.attention.interface import Attend
from nibbleflow.kernels.fp4.input_rounding import W4A4Linear
from nibbleflow.kernels.gemm.linear import Linear
from nibbleflow.kernels.norm import combine_experts
from nibbleflow.kernels.rope import LayerCache, QkvEpilogue
from nibbleflow.kernels.suite import Kernels


class ForwardBatch(NamedTuple):
    tokens: torch.Tensor
    positions: torch.Tensor
    cache_slots: torch.Tensor
    real_rows: torch.Tensor  # the rest pad a graph's batch, and their results may be anything
    attend: Attend


class ModelResources(NamedTuple):
    """What a model is built from."""

    shard: ModelShard
    tensors: Mapping[str, torch.Tensor]
    matrix: Callable[[str], Linear]
    cos_sin: torch.Tensor
    kernels: Kernels
    ranks: TensorParallelGroup


def _matrix(parts: ModelResources, name: str) -> Linear:
    """The arena holds activation scales only where 4-bit activations are emulated."""
    if (scales := parts.tensors.get(f"{name}.{INPUT_SCALE}")) is None:
        return parts.matrix(name)
    return W4A4Linear(parts.matrix(name), scales, parts.kernels.round_inputs)


class Norm:
    def __init__(self, parts: ModelResources, name: str) -> None:
        self._add_norm = parts.kernels.add_norm
        self._constants = (
            parts.tensors[name],
            parts.shard.model.residual_epsilon,
            parts.tensors.get(f"{name}_bias"),
        )

    def __call__(
        self, residual: torch.Tensor, update: torch.Tensor | None, topk_weights: torch.Tensor | None
    ) -> torch.Tensor:
        """Adds `update` to `residual` first."""
        return self._add_norm(residual, update, topk_weights, *self._constants)


class Layer:
    def __init__(self, parts: ModelResources, index: int) -> None:
        model = parts.shard.model
        self.kernels = parts.kernels
        self.ranks = parts.ranks
        self.experts = model.experts_in(index)
        self.gated = model.gated
        self.attention_norm, self.mlp_norm = (
            Norm(parts, f"{index}.{name}_norm") for name in ("attention", "mlp")
        )
        projections = [f"{index}.{name}" for name in ("qkv", "output", "gate_up", "down")]
        self.qkv, self.output, self.gate_up, self.down = (_matrix(parts, name) for name in projections)
        qkv_bias, self.output_bias, self.up_bias, self.down_bias = (
            parts.tensors.get(f"{name}_bias") for name in projections
        )
        qk_norm, self.router = (parts.tensors.get(f"{index}.{name}") for name in ("qk_norm", "router"))
        self.heads = QkvEpilogue(
            self.qkv.relative_scales, qkv_bias, qk_norm, model.norm_epsilon, parts.cos_sin
        )

    @property
    def kind(self) -> tuple[object, ...]:
        """Layers of one kind launch the same kernels."""
        return self.experts, *map(type, (self.qkv, self.output, self.gate_up, self.down))

    def attention(self, hidden: torch.Tensor, step: ForwardBatch, cache: LayerCache) -> torch.Tensor:
        qkv = self.qkv.forward(hidden)
        queries = self.kernels.rope_and_store_kv(qkv, self.heads, step.positions, step.cache_slots, cache)
        out = self.output.forward(step.attend(queries, cache).flatten(1))
        return _plus(self.ranks.all_reduce(out), self.output_bias)

    def feed_forward(
        self, hidden: torch.Tensor, step: ForwardBatch
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """With experts: a row for each token and expert, and the weights that the next norm sums them by."""
        if self.experts is None or self.router is None:
            inner = _plus(self.gate_up.forward(hidden), self.up_bias)
            inner = (
                self.kernels.silu_and_mul(inner, self.gate_up.relative_scales, None)
                if self.gated
                else gelu(inner)
            )
            return _plus(self.ranks.all_reduce(self.down.forward(inner)), self.down_bias), None
        logits = self.kernels.compute_logits(hidden, self.router)
        routing = self.kernels.route(logits, self.experts.per_token, self.experts.normalize, step.real_rows)
        activated = self.gate_up.forward_experts_silu(hidden, routing)
        if activated is None:
            gate_up = self.gate_up.forward_experts(hidden, routing)
            activated = self.kernels.silu_and_mul(gate_up, self.gate_up.relative_scales, routing.experts)
        out = self.down.forward_experts(activated, routing)
        return (
            (out, routing.topk_weights)
            if self.ranks.size == 1
            else (self.ranks.all_reduce(combine_experts(out, routing.topk_weights)), None)
        )


def _plus(out: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return out if bias is None else out.add_(bias)


class Decoder:
    def __init__(self, parts: ModelResources) -> None:
        self.kernels = parts.kernels
        self.ranks = parts.ranks
        self._shard = parts.shard
        self._model = model = parts.shard.whole
        self.embedding = parts.tensors["embedding"]
        self._positions = parts.tensors.get("positions")
        self._norm = Norm(parts, "norm")
        self._head = parts.tensors["embedding" if model.tied_head else "head"]
        self.layers = [Layer(parts, index) for index in range(model.layers)]

    def abridged(self) -> "Decoder":
        """With one layer of each kind, for warming up."""
        short = copy.copy(self)
        short.layers = list({layer.kind: layer for layer in self.layers}.values())
        return short

    def hidden_states(self, step: ForwardBatch, caches: Sequence[LayerCache]) -> torch.Tensor:
        residual = self._embed(step)
        update = None
        topk_weights = None
        for layer, cache in zip(self.layers, caches, strict=True):
            hidden = layer.attention_norm(residual, update, topk_weights)
            hidden = layer.mlp_norm(residual, layer.attention(hidden, step, cache), None)
            update, topk_weights = layer.feed_forward(hidden, step)
        return self._norm(residual, update, topk_weights)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = self.kernels.compute_logits(hidden, self._head)
        if self.ranks.size > 1:
            logits = torch.cat(self.ranks.all_gather(logits), dim=1)[:, : self._model.vocab_size].contiguous()
        return logits if self._model.logits_scaling == 1 else logits.div_(self._model.logits_scaling)

    def _embed(self, step: ForwardBatch) -> torch.Tensor:
        if self.ranks.size == 1:
            rows = self.embedding.index_select(0, step.tokens)
        else:
            wanted = step.tokens - self.ranks.rank * self._shard.vocabulary.size
            held = wanted.clamp(0, self._shard.vocabulary.size - 1)
            rows = self.ranks.all_reduce(
                self.embedding.index_select(0, held).where((held == wanted)[:, None], 0)
            )
        if self._model.embedding_gain != 1:
            rows *= self._model.embedding_gain
        return rows if self._positions is None else rows.add_(self._positions.index_select(0, step.positions))
