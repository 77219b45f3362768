"""The decoder that Llama, Qwen2, Qwen3, Qwen3-MoE and Granite-MoE are variants of."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from nibbleflow.checkpoint.architecture import Architecture
from nibbleflow.checkpoint.formats import INPUT_SCALE
from nibbleflow.kernels.attention import Attend
from nibbleflow.kernels.input_rounding import RoundedInputs
from nibbleflow.kernels.product import Matrix, scores
from nibbleflow.kernels.rope import HeadTransform, LayerCache
from nibbleflow.kernels.suite import Kernels


class Step(NamedTuple):
    tokens: torch.Tensor
    positions: torch.Tensor
    cache_slots: torch.Tensor
    real_rows: torch.Tensor  # the rest pad a graph's batch, and their results may be anything
    attend: Attend


class Parts(NamedTuple):
    """What a model is built from."""

    model: Architecture
    tensors: Mapping[str, torch.Tensor]
    matrix: Callable[[str], Matrix]
    angles: torch.Tensor
    kernels: Kernels


def _matrix(parts: Parts, name: str) -> Matrix:
    """The arena holds activation scales only where 4-bit activations are emulated."""
    if (scales := parts.tensors.get(f"{name}.{INPUT_SCALE}")) is None:
        return parts.matrix(name)
    return RoundedInputs(parts.matrix(name), scales, parts.kernels.round_inputs)


class Layer:
    def __init__(self, parts: Parts, index: int) -> None:
        self.kernels, self.experts = parts.kernels, parts.model.experts_in(index)
        self.attention_norm = parts.tensors[f"{index}.attention_norm"]
        self.mlp_norm = parts.tensors[f"{index}.mlp_norm"]
        self.qkv, self.output, self.gate_up, self.down = (
            _matrix(parts, f"{index}.{name}") for name in ("qkv", "output", "gate_up", "down")
        )
        qkv_bias, qk_norm, self.output_bias, self.router = (
            parts.tensors.get(f"{index}.{name}") for name in ("qkv_bias", "qk_norm", "output_bias", "router")
        )
        self.heads = HeadTransform(self.qkv.gains, qkv_bias, qk_norm, parts.model.norm_epsilon, parts.angles)

    @property
    def kind(self) -> tuple[object, ...]:
        """Layers of one kind launch the same kernels."""
        return self.experts, *map(type, (self.qkv, self.output, self.gate_up, self.down))

    def attention(self, hidden: torch.Tensor, step: Step, cache: LayerCache) -> torch.Tensor:
        qkv = self.qkv.multiply(hidden)
        queries = self.kernels.rotate_and_store(qkv, self.heads, step.positions, step.cache_slots, cache)
        out = self.output.multiply(step.attend(queries, cache).flatten(1))
        return out if self.output_bias is None else out.add_(self.output_bias)

    def feed_forward(self, hidden: torch.Tensor, step: Step) -> tuple[torch.Tensor, torch.Tensor | None]:
        """With experts: a row for each token and expert, and the weights that `add_norm` sums them by."""
        if self.experts is None or self.router is None:
            inner = self.kernels.gated_silu(self.gate_up.multiply(hidden), self.gate_up.gains, None)
            return self.down.multiply(inner), None
        routing = self.kernels.route(
            scores(hidden, self.router), self.experts.per_token, self.experts.normalize, step.real_rows
        )
        activated = self.gate_up.multiply_and_activate(hidden, routing)
        if activated is None:
            gate_up = self.gate_up.multiply_experts(hidden, routing)
            activated = self.kernels.gated_silu(gate_up, self.gate_up.gains, routing.experts)
        return self.down.multiply_experts(activated, routing), routing.mix


class Decoder:
    def __init__(self, parts: Parts) -> None:
        self.kernels, self.epsilon = parts.kernels, parts.model.residual_epsilon
        self.embedding_gain, self.logits_scaling = parts.model.embedding_gain, parts.model.logits_scaling
        self.embedding, self.norm = parts.tensors["embedding"], parts.tensors["norm"]
        self.head = self.embedding if parts.model.tied_head else parts.tensors["head"]
        self.layers = [Layer(parts, index) for index in range(parts.model.layers)]

    def abridged(self) -> "Decoder":
        """With one layer of each kind, for warming up."""
        short = copy.copy(self)
        short.layers = list({layer.kind: layer for layer in self.layers}.values())
        return short

    def hidden_states(self, step: Step, caches: Sequence[LayerCache]) -> torch.Tensor:
        add_norm, residual = self.kernels.add_norm, self.embedding.index_select(0, step.tokens)
        if self.embedding_gain != 1:
            residual *= self.embedding_gain
        update = mix = None
        for layer, cache in zip(self.layers, caches, strict=True):
            hidden = add_norm(residual, update, mix, layer.attention_norm, self.epsilon)
            hidden = add_norm(
                residual, layer.attention(hidden, step, cache), None, layer.mlp_norm, self.epsilon
            )
            update, mix = layer.feed_forward(hidden, step)
        return add_norm(residual, update, mix, self.norm, self.epsilon)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = scores(hidden, self.head)
        return logits if self.logits_scaling == 1 else logits.div_(self.logits_scaling)
