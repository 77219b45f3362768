"""Reads stored tensors by copying. Mapping the files would count all of them as this process's memory."""

import math
from collections.abc import Iterator

import torch

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.checkpoint.values import DTYPES
from nibbleflow.errors import CheckpointError, Fault

PIECE_BYTES = 32 << 20


def read_into(checkpoint: Checkpoint, name: str, out: torch.Tensor, first: int = 0) -> torch.Tensor:
    """Fills `out`, which is contiguous and of the stored type, from the tensor's element `first` on."""
    stored = checkpoint.tensors[name]
    with (checkpoint.folder / stored.shard).open("rb") as file:
        file.seek(stored.start + first * out.itemsize)
        if file.readinto(out.view(-1).view(torch.uint8).numpy().data) != out.nbytes:
            raise CheckpointError(checkpoint.folder, [Fault(stored.shard, "changed while it was being read")])
    return out


def read_pieces(checkpoint: Checkpoint, name: str, length: int | None = None) -> Iterator[torch.Tensor]:
    """The flattened tensor, `length` elements at a time."""
    stored = checkpoint.tensors[name]
    dtype, total, length = DTYPES[stored.dtype], math.prod(stored.shape), length or PIECE_BYTES // 4
    for first in range(0, total, length):
        yield read_into(checkpoint, name, torch.empty(min(length, total - first), dtype=dtype), first)
