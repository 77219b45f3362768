"""FP8 matrices with a scale for each row, and the rounding of values to FP8."""

from typing import NamedTuple

import torch

E4M3_MAX = 448.0


class PackedFp8(NamedTuple):
    """A batch of matrices in E4M3."""

    codes: torch.Tensor  # [matrices, rows, columns]
    row_scales: torch.Tensor  # float32 [matrices, rows]


def encode_fp8(values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Round `values / scale` to the nearest E4M3 value, clipping those that are too large."""
    return (values.float() / scale).clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def dequantize_fp8(packed: PackedFp8) -> torch.Tensor:
    """Return the matrices in float32."""
    return packed.codes.float().mul_(packed.row_scales[..., None])
