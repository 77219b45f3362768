"""The arithmetic of NVFP4: E2M1 codes, an FP8 scale for each 16 of them, and one FP32 scale."""

from typing import NamedTuple

import torch

from nibbleflow.formats.quantization import BLOCK

_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_VALUES = torch.cat([_MAGNITUDES, -_MAGNITUDES])
_BYTE_VALUES = torch.stack([_VALUES.repeat(16), _VALUES.repeat_interleave(16)], dim=1)  # low nibble first


class PackedNvfp4(NamedTuple):
    """The stored tensors of an NVFP4 weight."""

    codes: torch.Tensor  # uint8 [..., rows, columns / 2]
    block_scales: torch.Tensor  # float8_e4m3fn [..., rows, columns / 16]
    global_scale: torch.Tensor  # float32 [...]


def decode_e2m1(codes: torch.Tensor) -> torch.Tensor:
    """Turn bytes [..., n] into their two values each [..., 2 n], in float32."""
    return torch.nn.functional.embedding(codes.int(), _BYTE_VALUES.to(codes.device)).flatten(-2)


def dequantize(packed: PackedNvfp4) -> torch.Tensor:
    """Return the weight [..., rows, columns] in float32."""
    values = decode_e2m1(packed.codes)
    scales = packed.block_scales.float() * packed.global_scale[..., None, None]
    return values.view(*scales.shape, BLOCK).mul_(scales[..., None]).flatten(-2)
