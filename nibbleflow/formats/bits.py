"""Finds unusable values in a tensor's raw bits, without torch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nibbleflow.formats.quantization import TENSOR_NAMES

SCALES = {suffix for tensor_names in TENSOR_NAMES.values() for suffix in tensor_names.scale_suffixes}
FIRST_NOT_FINITE = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F800000}
NOT_FINITE = "holds NaN or infinity"
BAD_SCALE = "is not a finite, positive scale"
BAD_BLOCK_SCALE = "holds a block scale that is NaN or negative"


def as_floats(bits: NDArray[Any], dtype: str) -> NDArray[Any]:
    return (bits.astype("<u4") << 16).view("<f4") if dtype == "BF16" else bits.view(f"<f{bits.itemsize}")


def unusable_bits(suffix: str, dtype: str, bits: NDArray[Any]) -> tuple[NDArray[np.bool_], str]:
    """A flag for each row, by the rules of `values.find_unusable`."""
    if dtype == "F8_E4M3":
        return bits.max(axis=1) >= 0x7F, BAD_BLOCK_SCALE
    if dtype not in FIRST_NOT_FINITE:
        return np.zeros(len(bits), bool), NOT_FINITE
    first = FIRST_NOT_FINITE[dtype]
    sign = 1 << 8 * bits.itemsize - 1
    if suffix in SCALES:
        return (bits.min(axis=1) == 0) | (bits.max(axis=1) >= first), BAD_SCALE
    positive = bits.view(f"<i{bits.itemsize}").max(axis=1)
    negative = bits.max(axis=1)
    return (positive >= first) | (negative >= sign + first), NOT_FINITE
