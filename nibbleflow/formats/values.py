"""Which stored values are unusable. These rules run on any device; `stored` has them for plain bits."""

import torch

from nibbleflow.formats.bits import BAD_BLOCK_SCALE, BAD_SCALE, NOT_FINITE, SCALES

DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "U8": torch.uint8,
    "I32": torch.int32,
    "F8_E4M3": torch.float8_e4m3fn,
}


def find_unusable(suffix: str, stacked: torch.Tensor) -> tuple[torch.Tensor, str]:
    """A flag for each of the stacked tensors, and what a raised flag means. Never waits for a GPU."""
    rows = stacked.reshape(len(stacked), -1)
    if stacked.dtype == torch.float8_e4m3fn:
        return rows.view(torch.uint8).amax(dim=1) >= 0x7F, BAD_BLOCK_SCALE
    least, most = rows.aminmax(dim=1)
    if suffix in SCALES:
        return ~((least > 0) & (most < torch.inf)), BAD_SCALE
    return ~((least > -torch.inf) & (most < torch.inf)), NOT_FINITE
