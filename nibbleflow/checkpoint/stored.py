"""Stored tensors as plain bits, so that checking a folder needs no torch, which takes seconds to import."""

import math
import os
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nibbleflow.checkpoint.folder import Weights
from nibbleflow.checkpoint.formats import SPELLINGS
from nibbleflow.checkpoint.shards import ITEM_BYTES

PIECE_ELEMENTS = 4 << 20
READERS = min(8, os.cpu_count() or 1)
SCALES = {suffix for spelling in SPELLINGS.values() for suffix in spelling.of_scales}
FIRST_NOT_FINITE = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F800000}
NOT_FINITE, BAD_SCALE = "holds NaN or infinity", "is not a finite, positive scale"
BAD_BLOCK_SCALE = "holds a block scale that is NaN or negative"
UNTIED_HEAD = "differs from the embedding, though tie_word_embeddings is true; set that to false to use it"


def read_into(checkpoint: Weights, targets: Sequence[tuple[str, NDArray[Any]]], skip: int = 0) -> None:
    """Fills each contiguous array with its tensor's bytes, from byte `skip` on."""
    for shard, some in groupby(targets, lambda target: checkpoint.tensors[target[0]].shard):
        with (checkpoint.folder / shard).open("rb") as file:
            for name, out in some:
                file.seek(checkpoint.tensors[name].start + skip)
                if file.readinto(out.data) != out.nbytes:
                    raise checkpoint.changed(shard)


def read_bits(checkpoint: Weights, names: Sequence[str], first: int, length: int) -> NDArray[Any]:
    """[tensors, up to `length` elements] as unsigned integers, of tensors that have one type and size."""
    stored = checkpoint.tensors[names[0]]
    out = np.empty(
        (len(names), min(length, math.prod(stored.shape) - first)), f"<u{ITEM_BYTES[stored.dtype]}"
    )
    read_into(checkpoint, list(zip(names, out, strict=True)), first * out.itemsize)
    return out


def as_floats(bits: NDArray[Any], dtype: str) -> NDArray[Any]:
    return (bits.astype("<u4") << 16).view("<f4") if dtype == "BF16" else bits.view(f"<f{bits.itemsize}")


def unusable_bits(suffix: str, dtype: str, bits: NDArray[Any]) -> tuple[NDArray[np.bool_], str]:
    """A flag for each row, by the rules of `values.find_unusable`."""
    if dtype == "F8_E4M3":
        return bits.max(axis=1) >= 0x7F, BAD_BLOCK_SCALE
    if dtype not in FIRST_NOT_FINITE:
        return np.zeros(len(bits), bool), NOT_FINITE
    first, sign = FIRST_NOT_FINITE[dtype], 1 << 8 * bits.itemsize - 1
    if suffix in SCALES:
        return (bits.min(axis=1) == 0) | (bits.max(axis=1) >= first), BAD_SCALE
    positive, negative = bits.view(f"<i{bits.itemsize}").max(axis=1), bits.max(axis=1)
    return (positive >= first) | (negative >= sign + first), NOT_FINITE
