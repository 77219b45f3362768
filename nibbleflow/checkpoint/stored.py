"""Reads stored tensors as raw bits, so that checking a folder needs no torch, which is slow to import."""

import math
import os
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nibbleflow.checkpoint.folder import WeightFiles
from nibbleflow.files.shards import ITEM_BYTES

CHUNK_ELEMENTS = 4 << 20
READER_THREADS = min(8, os.cpu_count() or 1)
UNTIED_HEAD = "differs from the embedding, though tie_word_embeddings is true; set that to false to use it"


def read_into(
    checkpoint: WeightFiles, buffers: Sequence[tuple[str, NDArray[Any]]], byte_offset: int = 0
) -> None:
    """Fill each contiguous array with its tensor's bytes, from `byte_offset` on."""
    for shard, group in groupby(buffers, lambda buffer: checkpoint.tensors[buffer[0]].shard):
        with (checkpoint.folder / shard).open("rb") as file:
            for name, out in group:
                file.seek(checkpoint.tensors[name].start + byte_offset)
                if file.readinto(out.data) != out.nbytes:
                    raise checkpoint.changed_error(shard)


def read_bits(checkpoint: WeightFiles, names: Sequence[str], start: int, length: int) -> NDArray[Any]:
    """Read up to `length` elements from `start` of each flattened tensor, as unsigned integers.

    The tensors must have one dtype and size. The result is [tensors, elements].
    """
    stored = checkpoint.tensors[names[0]]
    num_elements = min(length, math.prod(stored.shape) - start)
    out = np.empty((len(names), num_elements), f"<u{ITEM_BYTES[stored.dtype]}")
    read_into(checkpoint, list(zip(names, out, strict=True)), start * out.itemsize)
    return out
