"""The choice of NVFP4 block scales, and the rounding of weights to E2M1 codes under them."""

import torch

from nibbleflow.kernels.gemm.nvfp4_layout import BLOCK

E2M1_MAX = 6.0  # the largest E2M1 value
MAX_SCALE = 448.0  # the largest E4M3 value
MIN_SCALE = 2.0**-9  # the smallest positive E4M3 value
# The scale search tries these offsets from the amax scale's FP8 byte. All 126 did no better than these ten.
FIRST_SEARCH_OFFSET = -2
LAST_SEARCH_OFFSET = 7
LARGEST_SCALE_BYTE = 0x7E


def round_to_e2m1(scaled: torch.Tensor) -> torch.Tensor:
    """Round float32 values to the nearest E2M1 value, ties to even.

    Adding and subtracting a number whose last bit is the grid's local step does the rounding.
    """
    scaled = scaled.clamp(-E2M1_MAX, E2M1_MAX)
    magic = (scaled.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=1).mul_(1.5 * 2**22)
    return scaled.add_(magic).sub_(magic)


def choose_scales(
    weight: torch.Tensor, global_scale: torch.Tensor, importance: torch.Tensor | None
) -> torch.Tensor:
    """Return FP8 block scales [matrices, rows, blocks] for `weight` [matrices, rows, columns].

    Each maps its block's largest magnitude to E2M1_MAX. With `importance` [matrices, columns], nearby
    scales are searched for the one with the least weighted squared error.
    """
    blocks = weight.float().unflatten(-1, (-1, BLOCK))
    tensor_scale = global_scale[:, None, None]
    amax = blocks.abs().amax(dim=-1)
    unrounded = (amax / (E2M1_MAX * tensor_scale)).clamp(MIN_SCALE, MAX_SCALE)
    amax_scales = unrounded.where(amax > 0, 1).to(torch.float8_e4m3fn)
    if importance is None:
        return amax_scales
    amax_byte = amax_scales.view(torch.uint8).int()
    importance = importance.unflatten(-1, (-1, BLOCK))[:, None]
    best_byte = amax_byte
    best_error = torch.full_like(amax, torch.inf)
    for offset in range(FIRST_SEARCH_OFFSET, LAST_SEARCH_OFFSET + 1):
        byte = (amax_byte + offset).clamp_(1, LARGEST_SCALE_BYTE)
        scale = (byte.to(torch.uint8).view(torch.float8_e4m3fn).float() * tensor_scale)[..., None]
        error = round_to_e2m1(blocks / scale).mul_(scale).sub_(blocks).square_().mul_(importance).sum(dim=-1)
        best_byte = byte.where(error < best_error, best_byte)
        best_error = error.minimum(best_error)
    return best_byte.to(torch.uint8).view(torch.float8_e4m3fn)


def encode(weight: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    """Return the nearest E2M1 codes, packed two to a byte. Ties go to the even code."""
    scale = scales.float() * global_scale[:, None, None]
    scaled = weight.float().unflatten(-1, (-1, BLOCK)) / scale[..., None]
    magnitude = scaled.abs().clamp_(max=E2M1_MAX)
    # The grid's step is 0.5 below 2, 1 below 4, and 2 above.
    magnitude = round_to_e2m1(magnitude)
    codes = torch.minimum(torch.minimum(magnitude * 2, magnitude + 2), magnitude / 2 + 4).to(torch.uint8)
    codes = (codes | (scaled < 0).to(torch.uint8) << 3).flatten(-2)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def pack(
    weight: torch.Tensor, global_scale: torch.Tensor, importance: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize `weight` [matrices, rows, columns], and return its packed codes and block scales."""
    scales = choose_scales(weight, global_scale, importance)
    return encode(weight, scales, global_scale), scales
