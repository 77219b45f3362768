"""Finds unusable values in tensors on any device. `bits` has the same rules without torch."""

import torch

from nibbleflow.formats.bits import BAD_BLOCK_SCALE, BAD_SCALE, NOT_FINITE, SCALE_SUFFIXES

DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "U8": torch.uint8,
    "I32": torch.int32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F64": torch.float64,
    "BOOL": torch.bool,
    "I8": torch.int8,
    "I16": torch.int16,
    "I64": torch.int64,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
}


def find_unusable(suffix: str, stacked: torch.Tensor) -> tuple[torch.Tensor, str]:
    """Flag each of the stacked tensors that holds an unusable value, and say what a flag means.

    This never waits for a GPU.
    """
    rows = stacked.reshape(len(stacked), -1)
    if stacked.dtype == torch.float8_e4m3fn and suffix not in SCALE_SUFFIXES:
        return (rows.view(torch.uint8) & 0x7F).amax(dim=1) == 0x7F, NOT_FINITE
    if stacked.dtype == torch.float8_e4m3fn:
        return rows.view(torch.uint8).amax(dim=1) >= 0x7F, BAD_BLOCK_SCALE
    minimum, maximum = rows.aminmax(dim=1)
    if suffix in SCALE_SUFFIXES:
        return ~((minimum > 0) & (maximum < torch.inf)), BAD_SCALE
    return ~((minimum > -torch.inf) & (maximum < torch.inf)), NOT_FINITE
