"""Divides a model among tensor-parallel ranks. Where sizes do not divide, shards are padded with zeros."""

from dataclasses import replace
from typing import NamedTuple

import torch

from nibbleflow.errors import UnsupportedError
from nibbleflow.formats.quantization import INPUT_SCALE
from nibbleflow.models.architecture import Architecture
from nibbleflow.models.parameters import Parameter

MLP_WIDTH_MULTIPLE = 32  # MLPs are split at multiples of this, which keeps NVFP4's blocks whole
# Every rank holds these whole. output_bias and down_bias are added once, after the all-reduce.
REPLICATED = {
    "norm",
    "attention_norm",
    "mlp_norm",
    "qk_norm",
    "norm_bias",
    "attention_norm_bias",
    "mlp_norm_bias",
    "positions",
    "router",
    "output_bias",
    "down_bias",
    INPUT_SCALE,
}


class Slice(NamedTuple):
    """A range of an unsharded dimension that one rank holds."""

    start: int
    stop: int
    size: int  # with padding

    def scaled(self, factor: int, offset: int = 0) -> "Slice":
        """Convert to a finer unit, as from heads to rows, and then move by `offset`."""
        return Slice(offset + self.start * factor, offset + self.stop * factor, self.size * factor)


Slices = tuple[Slice, ...]  # laid end to end; none at all keeps everything


def take_slices(tensor: torch.Tensor, dim: int, slices: Slices, pack_factor: int = 1) -> torch.Tensor:
    """Concatenate slices of a tensor along `dim`, each padded with zeros to its size.

    `pack_factor` is how many rows or columns one element along `dim` stands for.
    """
    if not slices:
        return tensor
    shape = list(tensor.shape)
    shape[dim] = sum(span.size for span in slices) // pack_factor
    out = tensor.new_zeros(shape)
    offset = 0
    for start, stop, size in slices:
        length = (stop - start) // pack_factor
        out.narrow(dim, offset, length).copy_(tensor.narrow(dim, start // pack_factor, length))
        offset += size // pack_factor
    return out


def _partition(total: int, index: int, count: int, multiple: int = 1) -> Slice:
    """Return one of `count` equal slices of `total`. If there are several, sizes round up to `multiple`."""
    size = total if count == 1 else -(-total // (count * multiple)) * multiple
    return Slice(min(index * size, total), min((index + 1) * size, total), size)


class ModelShard:
    """The part of a model that one rank holds.

    `whole` is the unsharded architecture. `model` is the same with this rank's sizes, padding included.
    """

    def __init__(self, whole: Architecture, rank: int = 0, tp_size: int = 1) -> None:
        self.whole = whole
        self.is_sharded = tp_size > 1
        # With more ranks than KV heads, several hold the same one and divide its query heads.
        kv_replicas = max(1, tp_size // whole.kv_heads)
        queries_per_kv = whole.heads // whole.kv_heads
        self._kv_heads = _partition(whole.kv_heads, rank // kv_replicas, tp_size // kv_replicas)
        self._query_heads = self._kv_heads.scaled(queries_per_kv)
        if kv_replicas > 1:
            within_group = _partition(queries_per_kv, rank % kv_replicas, kv_replicas)
            if self._kv_heads.stop > self._kv_heads.start:
                self._query_heads = within_group.scaled(1, offset=self._query_heads.start)
            else:  # this rank holds only padding
                self._query_heads = Slice(0, 0, within_group.size)
        self.vocabulary = _partition(whole.vocab_size, rank, tp_size)
        self._mlp_width = _partition(whole.mlp_width, rank, tp_size, MLP_WIDTH_MULTIPLE)
        expert_width = whole.experts.width if whole.experts else 0
        self._expert_width = _partition(expert_width, rank, tp_size, MLP_WIDTH_MULTIPLE)
        self.model = replace(
            whole,
            vocab_size=self.vocabulary.size,
            heads=self._query_heads.size,
            kv_heads=self._kv_heads.size,
            mlp_width=self._mlp_width.size,
            experts=replace(whole.experts, width=self._expert_width.size) if whole.experts else None,
        )

    @property
    def vocabulary_slices(self) -> Slices:
        """This rank's rows of the embedding and of the head."""
        return (self.vocabulary,) if self.is_sharded else ()

    def slices(self, parameter: Parameter, part_index: int) -> tuple[Slices, Slices]:
        """Return the slices that this rank takes of a stored part's rows, and of its columns."""
        if not self.is_sharded:
            return (), ()
        whole = self.whole
        width = self._expert_width if parameter.experts else self._mlp_width
        head_dim = whole.head_dim
        match parameter.name.rpartition(".")[2]:
            case "embedding" | "head":
                return self.vocabulary_slices, ()
            case "qkv" | "qkv_bias" if len(parameter.parts) == 1:  # stored fused
                query_rows = self._query_heads.scaled(head_dim)
                key_rows = self._kv_heads.scaled(head_dim, offset=whole.heads * head_dim)
                value_rows = self._kv_heads.scaled(head_dim, offset=(whole.heads + whole.kv_heads) * head_dim)
                return (query_rows, key_rows, value_rows), ()
            case "qkv" | "qkv_bias":
                heads = self._query_heads if part_index == 0 else self._kv_heads
                return (heads.scaled(head_dim),), ()
            case "output":
                return (), (self._query_heads.scaled(head_dim),)
            case "gate_up" | "gate_up_bias":
                return (width,), ()
            case "down":
                return (), (width,)
            case kind if kind in REPLICATED:
                return (), ()
        raise UnsupportedError(f"{parameter.name} has no rule for tensor parallelism. Serve with --tp 1.")
