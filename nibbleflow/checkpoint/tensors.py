"""Reads stored tensors by copying. Mapping the files would count all of them as this process's memory."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from nibbleflow.checkpoint.folder import WeightFiles
from nibbleflow.checkpoint.stored import CHUNK_ELEMENTS, read_bits
from nibbleflow.formats.values import DTYPES


def as_bytes(tensor: torch.Tensor) -> NDArray[Any]:
    """View a contiguous CPU tensor as a NumPy array whose last dimension is in bytes."""
    return torch.atleast_1d(tensor).view(torch.uint8).numpy()


def read_slice(checkpoint: WeightFiles, names: Sequence[str], start: int, length: int) -> torch.Tensor:
    """Read up to `length` elements from `start` of each flattened tensor, in its stored dtype.

    The tensors must have one dtype and size. The result is [tensors, elements].
    """
    bits = read_bits(checkpoint, names, start, length)
    return torch.from_numpy(bits.view("u1")).view(DTYPES[checkpoint.tensors[names[0]].dtype])


def read_chunks(checkpoint: WeightFiles, name: str, length: int | None = None) -> Iterator[torch.Tensor]:
    """Yield the flattened tensor, `length` elements at a time."""
    length = length or CHUNK_ELEMENTS
    for start in range(0, math.prod(checkpoint.tensors[name].shape), length):
        yield read_slice(checkpoint, [name], start, length)[0]


def read_tensor(checkpoint: WeightFiles, name: str) -> torch.Tensor:
    """Read a whole tensor in its stored shape and dtype."""
    return torch.cat(list(read_chunks(checkpoint, name))).view(checkpoint.tensors[name].shape)
