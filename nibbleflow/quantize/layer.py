"""Takes the calibration tokens through one layer, quantizing each matrix as they reach it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple, Protocol

import torch
from torch.nn import functional

from nibbleflow.engine.layers.rotary import cos_sin_cache
from nibbleflow.kernels.activation import gelu, silu_and_mul
from nibbleflow.kernels.norm import add_norm
from nibbleflow.models.architecture import Architecture
from nibbleflow.quantize.moments import Sample

CHUNK_TOKENS = 2048
BATCH_BYTES = 512 << 20  # of the experts that are solved together, counting weights and Hessians
SPARE_IMPORTANCE = 0.25  # of a token that an expert is shown though it was not routed there
Samples = Callable[[], Iterator[Sample]]


class Fit(Protocol):
    def __call__(
        self, name: str, first: int, weights: torch.Tensor, samples: Sequence[Samples], tokens: Sequence[int]
    ) -> torch.Tensor:
        """Quantizes the matrices of experts `first` on, and returns what they have become."""


class ExpertTokens(NamedTuple):
    """The tokens that one expert sees. The first `routed` of them are its own."""

    tokens: torch.Tensor
    routed: int
    topk_weights: torch.Tensor
    importance: torch.Tensor


class LayerPass:
    """`streams` [1 or 2, tokens, hidden] is updated in place. A second stream meets the quantized weights."""

    def __init__(
        self,
        model: Architecture,
        index: int,
        tensors: Mapping[str, torch.Tensor],
        streams: torch.Tensor,
        fit: Fit,
    ) -> None:
        self._model = model
        self._index = index
        self._tensors = tensors
        self._streams = streams
        self._fit = fit
        self._epsilon = model.residual_epsilon
        self._everyone = torch.arange(streams.shape[1], device=streams.device)

    def attention(self, lengths: list[int]) -> None:
        hidden = self._normalized("attention_norm")
        qkv = self._fit_dense("qkv", hidden, torch.ones_like(hidden[0, :, 0]), None)
        cos_sin = cos_sin_cache(self._model, max(lengths, default=1)).to(hidden.device)
        attended = hidden.new_empty(*hidden.shape[:2], self._model.heads * self._model.head_dim)
        for rows, length in _equally_long(lengths):
            projected = (hidden[:, rows] @ qkv.mT + self._vector("qkv_bias")).view(-1, length, qkv.shape[1])
            attended[:, rows] = self._attend(projected, cos_sin).reshape(len(hidden), -1, attended.shape[2])
        output = self._fit_dense("output", attended, self._importance(), self._streams[0] - self._streams[-1])
        self._streams.baddbmm_(attended, output.mT).add_(self._vector("output_bias"))

    def feed_forward(self, spare_tokens: int) -> None:
        """An expert with fewer than `spare_tokens` is also shown those that it came closest to getting."""
        hidden = self._normalized("mlp_norm")
        shares = self._shares(hidden[0], spare_tokens)
        # Several experts add to one token, so none of them is asked to make up for its drift.
        drift = self._streams[0] - self._streams[-1] if len(shares) == 1 else None
        _, rows, columns = self._tensors["gate_up"].shape
        step = max(1, _batch_bytes(hidden.device) // (4 * columns * (rows + columns)))
        for first in range(0, len(shares), step):
            batch = shares[first : first + step]
            samples = [partial(_samples, hidden, share, None, None) for share in batch]
            gate_up = self._fit_all("gate_up", first, batch, samples)
            expansions = [partial(self._activated, matrix) for matrix in gate_up]
            samples = [
                partial(_samples, hidden, *pair, drift) for pair in zip(batch, expansions, strict=True)
            ]
            down = self._fit_all("down", first, batch, samples)
            for share, expand, contracting in zip(batch, expansions, down, strict=True):
                for tokens, topk_weights in _chunks(share.tokens[: share.routed], share.topk_weights):
                    update = expand(hidden[:, tokens]) @ contracting.mT
                    self._streams[:, tokens] += update * topk_weights[:, None]
        if self._model.mlp_bias:
            self._streams += self._vector("down_bias")

    def _activated(self, gate_up: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        if not self._model.gated:
            return gelu(hidden @ gate_up.mT + self._vector("gate_up_bias"))
        return silu_and_mul((hidden @ gate_up.mT).flatten(0, 1), None, None).unflatten(0, hidden.shape[:2])

    def _shares(self, hidden: torch.Tensor, spare_tokens: int) -> list[ExpertTokens]:
        importance = self._importance()
        if not (experts := self._model.experts_in(self._index)):
            return [ExpertTokens(self._everyone, len(hidden), torch.ones_like(importance), importance)]
        odds = (hidden @ self._tensors["router"][0].float().T).softmax(dim=1)
        topk_weights, chosen = odds.topk(experts.per_token, dim=1)
        topk_weights = (
            topk_weights / topk_weights.sum(dim=1, keepdim=True) if experts.normalize else topk_weights
        )
        mixes, is_routed = (
            torch.zeros_like(odds).scatter_(1, chosen, value)
            for value in (topk_weights, torch.ones_like(topk_weights))
        )
        ranked = (odds + is_routed).T.argsort(dim=1, descending=True, stable=True)
        weights = (
            mixes.square().where(is_routed > 0, SPARE_IMPORTANCE * topk_weights[:, -1:].square())
            * importance[:, None]
        )
        shares = []
        for expert, routed in enumerate(is_routed.sum(dim=0).int().tolist()):
            tokens = ranked[expert, : max(routed, spare_tokens)]
            shares.append(
                ExpertTokens(tokens, routed, mixes[tokens[:routed], expert], weights[tokens, expert])
            )
        return shares

    def _fit_dense(
        self, name: str, inputs: torch.Tensor, importance: torch.Tensor, drift: torch.Tensor | None
    ) -> torch.Tensor:
        share = ExpertTokens(self._everyone, len(importance), importance, importance)
        return self._fit_all(name, 0, [share], [partial(_samples, inputs, share, None, drift)])[0]

    def _fit_all(
        self, name: str, first: int, shares: list[ExpertTokens], samples: Sequence[Samples]
    ) -> torch.Tensor:
        """[matrices, streams, rows, columns]"""
        weights = self._tensors[name][first : first + len(shares)].float()
        restored = self._fit(name, first, weights, samples, [share.routed for share in shares])
        return weights[:, None] if len(self._streams) == 1 else torch.stack([weights, restored], dim=1)

    def _importance(self) -> torch.Tensor:
        """An error counts relative to the residual that it joins, because the next norm divides by that."""
        return 1 / (self._streams[0].square().mean(dim=1) + self._epsilon)

    def _normalized(self, name: str) -> torch.Tensor:
        bias = self._tensors[f"{name}_bias"][0].float() if self._model.layer_norm else None
        return add_norm(self._streams, None, None, self._tensors[name][0].float(), self._epsilon, bias)

    def _vector(self, name: str) -> torch.Tensor | float:
        return self._tensors[name][0].float() if name in self._tensors else 0.0

    def _attend(self, qkv: torch.Tensor, cos_sin: torch.Tensor) -> torch.Tensor:
        model = self._model
        (cos, sin) = cos_sin[: qkv.shape[1]].chunk(2, dim=1)
        heads = qkv.unflatten(2, (-1, model.head_dim)).transpose(1, 2)
        *turned, values = heads.split([model.heads, model.kv_heads, model.kv_heads], dim=1)
        for place, part in enumerate(turned):
            if model.qk_norm:
                gain = self._tensors["qk_norm"].view(2, -1)[place].float()
                part = functional.rms_norm(part, gain.shape, gain, model.norm_epsilon)
            low, high = part.chunk(2, dim=3)
            turned[place] = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=3)
        out = functional.scaled_dot_product_attention(
            turned[0], turned[1], values, is_causal=True, scale=model.attention_scale, enable_gqa=True
        )
        return out.transpose(1, 2).flatten(2)


def _batch_bytes(device: torch.device) -> int:
    """By the card and not by its free memory, so that a rerun gives the same bytes."""
    return (
        torch.cuda.get_device_properties(device).total_memory // 64 if device.type == "cuda" else BATCH_BYTES
    )


def _equally_long(lengths: list[int]) -> Iterator[tuple[slice, int]]:
    """The tokens of neighbouring sequences that can attend in one batch, and those sequences' length."""
    end = 0
    for length, run in groupby(lengths):
        count = len(list(run))
        step = max(1, CHUNK_TOKENS // length)
        for first in range(0, count, step):
            yield slice(end, end := end + min(step, count - first) * length), length


def _chunks(*tensors: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    for start in range(0, len(tensors[0]), CHUNK_TOKENS):
        yield [tensor[start : start + CHUNK_TOKENS] for tensor in tensors]


def _samples(
    inputs: torch.Tensor,
    share: ExpertTokens,
    expand: Callable[[torch.Tensor], torch.Tensor] | None,
    drift: torch.Tensor | None,
) -> Iterator[Sample]:
    """With `expand`, its activations. They are made again for each use, being too wide to keep."""
    for tokens, importance in _chunks(share.tokens, share.importance):
        seen = inputs[:, tokens] if expand is None else expand(inputs[:, tokens])
        yield Sample(seen, importance, None if drift is None else drift[tokens])
