"""Finds unusable values in a tensor's raw bits, without torch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nibbleflow.formats.quantization import TENSOR_NAMES

SCALE_SUFFIXES = {suffix for tensor_names in TENSOR_NAMES.values() for suffix in tensor_names.scale_suffixes}
# Every bit pattern from these up to the sign bit is infinity or NaN.
INFINITY_BITS = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F800000}
NOT_FINITE = "holds NaN or infinity"
BAD_SCALE = "is not a finite, positive scale"
BAD_BLOCK_SCALE = "holds a block scale that is NaN or negative"


def as_floats(bits: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Reinterpret raw bits as floats. BF16 is widened to float32, because NumPy lacks it."""
    if dtype == "BF16":
        return (bits.astype("<u4") << 16).view("<f4")
    return bits.view(f"<f{bits.itemsize}")


def unusable_bits(suffix: str, dtype: str, bits: NDArray[Any]) -> tuple[NDArray[np.bool_], str]:
    """Flag each row of `bits` that holds an unusable value, and say what a flag means.

    The rules are those of `values.find_unusable`.
    """
    is_scale = suffix.endswith(tuple(SCALE_SUFFIXES))
    if dtype == "F8_E4M3" and not is_scale:  # FP8 weights, which may be negative
        return (bits & 0x7F).max(axis=1) == 0x7F, NOT_FINITE
    if dtype == "F8_E8M0" or (dtype == "U8" and suffix.endswith("_scales")):  # powers of two
        return bits.max(axis=1) == 0xFF, BAD_SCALE
    if dtype == "F8_E4M3":
        return bits.max(axis=1) >= 0x7F, BAD_BLOCK_SCALE
    if dtype not in INFINITY_BITS:
        return np.zeros(len(bits), bool), NOT_FINITE
    infinity = INFINITY_BITS[dtype]
    sign_bit = 1 << (8 * bits.itemsize - 1)
    if is_scale:
        return (bits.min(axis=1) == 0) | (bits.max(axis=1) >= infinity), BAD_SCALE
    signed_max = bits.view(f"<i{bits.itemsize}").max(axis=1)
    unsigned_max = bits.max(axis=1)
    return (signed_max >= infinity) | (unsigned_max >= sign_bit + infinity), NOT_FINITE
