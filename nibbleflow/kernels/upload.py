"""The upload of a step's small arrays in one host-to-device copy, and helpers that lay them out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nibbleflow.kernels.integers import round_up

IntArray = NDArray[np.integer[Any]]
ALIGNMENT = 4  # in elements; Triton compiles a kernel again for a pointer that is not 16-byte aligned


class Uploader:
    """A device buffer that receives several arrays in one copy.

    An array's address depends only on the lengths of those before it, so CUDA graphs can hold on to it.
    """

    def __init__(self, device: torch.device, capacity: int) -> None:
        self._buffer = torch.zeros(capacity, dtype=torch.int32, device=device)

    def send(self, arrays: Sequence[NDArray[Any]]) -> list[torch.Tensor]:
        """Copy `arrays` to the device, and return a flat view of each.

        Integers arrive as int32 and float32 as itself. The views last until the next call's work begins.
        """
        starts = [0]
        for array in arrays:
            starts.append(starts[-1] + round_up(max(array.size, 1), ALIGNMENT))
        host = torch.empty(starts[-1], dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        flat = host.numpy()
        views = []
        for array, start in zip(arrays, starts, strict=False):
            is_float = array.dtype == np.float32
            words = array.view(np.int32) if is_float else array
            flat[start : start + array.size] = words.reshape(-1)
            view = self._buffer[start : start + max(array.size, 1)]
            views.append(view.view(torch.float32) if is_float else view)
        self._buffer[: len(host)].copy_(host, non_blocking=True)
        return views


def padded(array: IntArray, length: int) -> IntArray:
    """Return an int32 copy of `array`, padded with zeros to `length` rows."""
    result = np.zeros((length, *array.shape[1:]), np.int32)
    result[: len(array)] = array
    return result


def offsets_of(counts: IntArray) -> IntArray:
    """Return where each run begins if runs of these lengths are laid end to end, and then the total."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=starts[1:])
    return starts


def expand_counts(counts: IntArray) -> tuple[IntArray, IntArray]:
    """Lay runs of these lengths end to end, and return each element's run and its index in that run."""
    run = np.repeat(np.arange(len(counts)), counts)
    return run, np.arange(len(run)) - offsets_of(counts)[run]


def split_into_tiles(sizes: IntArray, tile_rows: int) -> tuple[IntArray, IntArray, IntArray]:
    """Split runs of rows into tiles. Return each tile's run, its first row in that run, and its size."""
    run, tile = expand_counts(-(-sizes // tile_rows))
    first_row = tile * tile_rows
    return run, first_row, np.minimum(tile_rows, sizes[run] - first_row)
