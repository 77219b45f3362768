"""The arithmetic of AWQ: 4-bit integers, with a zero point and a scale for each group of inputs."""

from typing import NamedTuple

import torch

SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # of a word's eight outputs: the even ones fill its low half


class AwqTensors(NamedTuple):
    """The stored tensors of an AWQ weight."""

    codes: torch.Tensor  # int32 [..., columns, rows / 8]
    zeros: torch.Tensor  # int32 [..., groups, rows / 8]
    scales: torch.Tensor  # [..., groups, rows]


def dequantize_awq(packed: AwqTensors) -> torch.Tensor:
    """Return the weight [..., rows, columns] in float32."""
    codes = _unpack(packed.codes)
    zeros = _unpack(packed.zeros)
    centred_codes = codes.unflatten(-2, (zeros.shape[-2], -1)) - zeros[..., None, :]
    return (centred_codes * packed.scales.float()[..., None, :]).flatten(-3, -2).mT


def _unpack(words: torch.Tensor) -> torch.Tensor:
    """Split int32 words [..., n] into their 4-bit values [..., 8 * n], in the outputs' order."""
    return torch.stack([(words >> shift & 15).to(torch.int8) for shift in SHIFTS], dim=-1).flatten(-2)
