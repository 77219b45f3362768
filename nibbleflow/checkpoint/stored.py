"""Stored tensors as plain bits, so that checking a folder needs no torch, which takes seconds to import."""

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


def read_into(checkpoint: WeightFiles, targets: Sequence[tuple[str, NDArray[Any]]], skip: int = 0) -> None:
    """Fills each contiguous array with its tensor's bytes, from byte `skip` on."""
    for shard, some in groupby(targets, lambda target: checkpoint.tensors[target[0]].shard):
        with (checkpoint.folder / shard).open("rb") as file:
            for name, out in some:
                file.seek(checkpoint.tensors[name].start + skip)
                if file.readinto(out.data) != out.nbytes:
                    raise checkpoint.changed(shard)


def read_bits(checkpoint: WeightFiles, names: Sequence[str], first: int, length: int) -> NDArray[Any]:
    """[tensors, up to `length` elements] as unsigned integers, of tensors that have one type and size."""
    stored = checkpoint.tensors[names[0]]
    out = np.empty(
        (len(names), min(length, math.prod(stored.shape) - first)), f"<u{ITEM_BYTES[stored.dtype]}"
    )
    read_into(checkpoint, list(zip(names, out, strict=True)), first * out.itemsize)
    return out
