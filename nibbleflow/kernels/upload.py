"""Moves a step's small arrays to the device in one copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]
ALIGNMENT = 4  # in elements; Triton compiles a kernel again for a pointer that is not 16-byte aligned


class Uploader:
    """An array's address depends only on the lengths of those before it, so CUDA graphs can hold on to it."""

    def __init__(self, device: torch.device, capacity: int) -> None:
        self._buffer = torch.zeros(capacity, dtype=torch.int32, device=device)

    def send(self, arrays: Sequence[NDArray[Any]]) -> list[torch.Tensor]:
        """Integers arrive as int32 and float32 as itself. They last until the next call's work begins."""
        starts = [0]
        for array in arrays:
            starts.append(starts[-1] + -(-max(array.size, 1) // ALIGNMENT) * ALIGNMENT)
        host = torch.empty(starts[-1], dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        flat = host.numpy()
        views = []
        for array, start in zip(arrays, starts, strict=False):
            is_float = array.dtype == np.float32
            flat[start : start + array.size] = (array.view(np.int32) if is_float else array).reshape(-1)
            view = self._buffer[start : start + max(array.size, 1)]
            views.append(view.view(torch.float32) if is_float else view)
        self._buffer[: len(host)].copy_(host, non_blocking=True)
        return views


def padded(array: Ints, length: int) -> Ints:
    result = np.zeros((length, *array.shape[1:]), np.int32)
    result[: len(array)] = array
    return result


def offsets_of(counts: Ints) -> Ints:
    """Where each run begins if they are laid end to end, and then the total."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=starts[1:])
    return starts


def expand_counts(counts: Ints) -> tuple[Ints, Ints]:
    """For runs of these lengths laid end to end: each element's run, and its place in that run."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - offsets_of(counts)[owner]
