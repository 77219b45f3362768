"""Chooses NVFP4 block scales, and rounds weights to E2M1 codes under them."""

import torch

from nibbleflow.kernels.gemm.nvfp4_layout import BLOCK

MAX_CODE = 6.0
MAX_SCALE = 448.0
MIN_SCALE = 2.0**-9
FIRST_STEP, LAST_STEP = -2, 7  # FP8 codes around the max scale; all 126 did no better than these ten
LARGEST_SCALE_BYTE = 0x7E


def nearest_value(scaled: torch.Tensor) -> torch.Tensor:
    """On E2M1's grid. Adding a number whose last bit is the grid's step there does the rounding."""
    scaled = scaled.clamp(-MAX_CODE, MAX_CODE)
    big = (scaled.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=1).mul_(1.5 * 2**22)
    return scaled.add_(big).sub_(big)


def choose_scales(
    weight: torch.Tensor, global_scale: torch.Tensor, importance: torch.Tensor | None
) -> torch.Tensor:
    """For [matrices, rows, columns]. With `importance` [matrices, columns], those of least weighted error."""
    blocks = weight.float().unflatten(-1, (-1, BLOCK))
    outer = global_scale[:, None, None]
    largest = blocks.abs().amax(dim=-1)
    best = (
        (largest / (MAX_CODE * outer))
        .clamp(MIN_SCALE, MAX_SCALE)
        .where(largest > 0, 1)
        .to(torch.float8_e4m3fn)
    )
    if importance is None:
        return best
    centre = best.view(torch.uint8).int()
    importance = importance.unflatten(-1, (-1, BLOCK))[:, None]
    chosen = centre
    least = torch.full_like(largest, torch.inf)
    for step in range(FIRST_STEP, LAST_STEP + 1):
        byte = (centre + step).clamp_(1, LARGEST_SCALE_BYTE)
        scale = (byte.to(torch.uint8).view(torch.float8_e4m3fn).float() * outer)[..., None]
        error = nearest_value(blocks / scale).mul_(scale).sub_(blocks).square_().mul_(importance).sum(dim=-1)
        chosen = byte.where(error < least, chosen)
        least = error.minimum(least)
    return chosen.to(torch.uint8).view(torch.float8_e4m3fn)


def encode(weight: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    """The nearest codes, two to a byte. Ties go to the even code."""
    scale = scales.float() * global_scale[:, None, None]
    scaled = weight.float().unflatten(-1, (-1, BLOCK)) / scale[..., None]
    size = scaled.abs().clamp_(max=MAX_CODE)
    # The grid's step is 0.5 below 2, 1 below 4, and 2 above.
    size = nearest_value(size)
    codes = torch.minimum(torch.minimum(size * 2, size + 2), size / 2 + 4).to(torch.uint8)
    codes = (codes | (scaled < 0).to(torch.uint8) << 3).flatten(-2)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def pack(
    weight: torch.Tensor, global_scale: torch.Tensor, importance: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and block scales."""
    scales = choose_scales(weight, global_scale, importance)
    return encode(weight, scales, global_scale), scales
