"""The arithmetic of NVFP4: E2M1 codes, an FP8 scale for each 16 of them, and one FP32 scale."""

from typing import NamedTuple

import torch

from nibbleflow.checkpoint.formats import BLOCK

MAX_CODE, MAX_SCALE, MIN_SCALE = 6.0, 448.0, 2.0**-9
_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_VALUES = torch.cat([_MAGNITUDES, -_MAGNITUDES])
_BYTE_VALUES = torch.stack([_VALUES.repeat(16), _VALUES.repeat_interleave(16)], dim=1)  # low nibble first


class Packed(NamedTuple):
    codes: torch.Tensor  # uint8 [..., rows, columns / 2]
    block_scales: torch.Tensor  # float8_e4m3fn [..., rows, columns / 16]
    global_scale: torch.Tensor  # float32 [...]


def dequantize(packed: Packed) -> torch.Tensor:
    values = torch.nn.functional.embedding(packed.codes.int(), _BYTE_VALUES.to(packed.codes.device))
    scales = packed.block_scales.float() * packed.global_scale[..., None, None]
    return values.view(*scales.shape, BLOCK).mul_(scales[..., None]).flatten(-2)


def encode(weight: torch.Tensor, block_scales: torch.Tensor, global_scale: torch.Tensor) -> Packed:
    """Rounds each weight to the nearest code under the given scales. Ties go to the even code."""
    scaled = weight.float().unflatten(-1, (-1, BLOCK)) / (block_scales.float() * global_scale)[..., None]
    size = scaled.abs().clamp_(max=MAX_CODE)
    # The grid's step is 0.5 below 2, 1 below 4, and 2 above, so the code is the least of three lines.
    codes = torch.minimum(torch.minimum(size * 2, size + 2), size / 2 + 4).round_().to(torch.uint8)
    codes = (codes | (scaled < 0).to(torch.uint8) << 3).flatten(-2)
    return Packed(codes[..., 0::2] | codes[..., 1::2] << 4, block_scales, global_scale)
