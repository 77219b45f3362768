"""The part of a model that one rank holds. Where sizes do not divide, it is padded with zeros."""

from dataclasses import replace
from typing import NamedTuple

import torch

from nibbleflow.errors import UnsupportedError
from nibbleflow.formats.quantization import INPUT_SCALE
from nibbleflow.models.architecture import Architecture
from nibbleflow.models.parameters import Parameter

WIDTH_STEP = 32  # feed-forward widths are cut at multiples of this, which keeps NVFP4's blocks whole
# Every rank holds these whole. The two biases are added once, after the all-reduce.
REPLICATED = {
    *("norm", "attention_norm", "mlp_norm", "qk_norm", "norm_bias", "attention_norm_bias", "mlp_norm_bias"),
    *("positions", "router", "output_bias", "down_bias", INPUT_SCALE),
}


class Slice(NamedTuple):
    start: int
    stop: int
    size: int  # with padding

    def times(self, factor: int, offset: int = 0) -> "Slice":
        return Slice(offset + self.start * factor, offset + self.stop * factor, self.size * factor)


Slices = tuple[Slice, ...]  # laid end to end; none at all keeps everything


def take_slices(tensor: torch.Tensor, dim: int, slices: Slices, per: int = 1) -> torch.Tensor:
    """`per` is how many rows or columns one element along `dim` stands for."""
    if not slices:
        return tensor
    shape = list(tensor.shape)
    shape[dim] = sum(span.size for span in slices) // per
    out = tensor.new_zeros(shape)
    place = 0
    for start, stop, size in slices:
        length = (stop - start) // per
        out.narrow(dim, place, length).copy_(tensor.narrow(dim, start // per, length))
        place += size // per
    return out


def _portion(total: int, index: int, count: int, step: int = 1) -> Slice:
    size = total if count == 1 else -(-total // (count * step)) * step
    return Slice(min(index * size, total), min((index + 1) * size, total), size)


class ModelShard:
    def __init__(self, whole: Architecture, rank: int = 0, ranks: int = 1) -> None:
        self.whole = whole
        self.is_sharded = ranks > 1
        # With more ranks than KV heads, several hold the same one and divide its query heads.
        copies = max(1, ranks // whole.kv_heads)
        group = whole.heads // whole.kv_heads
        self._keys = _portion(whole.kv_heads, rank // copies, ranks // copies)
        self._queries = self._keys.times(group)
        if copies > 1:
            own = _portion(group, rank % copies, copies).times(1, self._queries.start)
            self._queries = own if self._keys.stop > self._keys.start else Slice(0, 0, own.size)
        self.vocabulary = _portion(whole.vocab_size, rank, ranks)
        self._width = _portion(whole.mlp_width, rank, ranks, WIDTH_STEP)
        self._expert_width = _portion(whole.experts.width if whole.experts else 0, rank, ranks, WIDTH_STEP)
        self.model = replace(
            whole,
            vocab_size=self.vocabulary.size,
            heads=self._queries.size,
            kv_heads=self._keys.size,
            mlp_width=self._width.size,
            experts=whole.experts and replace(whole.experts, width=self._expert_width.size),
        )

    @property
    def vocabulary_slices(self) -> Slices:
        return (self.vocabulary,) if self.is_sharded else ()

    def slices(self, parameter: Parameter, part: int) -> tuple[Slices, Slices]:
        """Of a stored part's rows, and of its columns."""
        if not self.is_sharded:
            return (), ()
        model = self.whole
        width = self._expert_width if parameter.experts else self._width
        dim = model.head_dim
        match parameter.name.rpartition(".")[2]:
            case "embedding" | "head":
                return self.vocabulary_slices, ()
            case "qkv" | "qkv_bias" if len(parameter.parts) == 1:
                keys = model.heads * dim
                values = (model.heads + model.kv_heads) * dim
                return (
                    self._queries.times(dim),
                    self._keys.times(dim, keys),
                    self._keys.times(dim, values),
                ), ()
            case "qkv" | "qkv_bias":
                return ((self._keys if part else self._queries).times(dim),), ()
            case "output":
                return (), (self._queries.times(dim),)
            case "gate_up" | "gate_up_bias":
                return (width,), ()
            case "down":
                return (), (width,)
            case kind if kind in REPLICATED:
                return (), ()
        raise UnsupportedError(f"{parameter.name} has no rule for tensor parallelism. Serve with --tp 1.")
