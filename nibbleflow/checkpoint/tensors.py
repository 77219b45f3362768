"""Reads stored tensors by copying. Mapping the files would count all of them as this process's memory."""

import math
import os
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from numpy.typing import NDArray

from nibbleflow.checkpoint.folder import Weights
from nibbleflow.checkpoint.values import DTYPES

PIECE_ELEMENTS = 4 << 20
READERS = min(8, os.cpu_count() or 1)


def as_bytes(tensor: torch.Tensor) -> NDArray[Any]:
    """A view of a contiguous CPU tensor, with its last dimension in bytes."""
    return torch.atleast_1d(tensor).view(torch.uint8).numpy()


def read_into(checkpoint: Weights, targets: Sequence[tuple[str, NDArray[Any]]], skip: int = 0) -> None:
    """Fills each contiguous array with its tensor's bytes, from byte `skip` on."""
    for shard, some in groupby(targets, lambda target: checkpoint.tensors[target[0]].shard):
        with (checkpoint.folder / shard).open("rb") as file:
            for name, out in some:
                file.seek(checkpoint.tensors[name].start + skip)
                if file.readinto(out.data) != out.nbytes:
                    raise checkpoint.changed(shard)


def read_stretch(checkpoint: Weights, names: Sequence[str], first: int, length: int) -> torch.Tensor:
    """[tensors, up to `length` elements], of tensors that have one type and size."""
    stored = checkpoint.tensors[names[0]]
    out = torch.empty(len(names), min(length, math.prod(stored.shape) - first), dtype=DTYPES[stored.dtype])
    read_into(checkpoint, list(zip(names, as_bytes(out), strict=True)), first * out.itemsize)
    return out


def read_pieces(checkpoint: Weights, name: str, length: int | None = None) -> Iterator[torch.Tensor]:
    """The flattened tensor, `length` elements at a time."""
    length = length or PIECE_ELEMENTS
    for first in range(0, math.prod(checkpoint.tensors[name].shape), length):
        yield read_stretch(checkpoint, [name], first, length)[0]
