"""The arithmetic of AWQ: 4-bit integers, with a zero point and a scale for each group of inputs."""

from typing import NamedTuple

import torch

SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # of a word's eight outputs: the even ones fill its low half


class AwqTensors(NamedTuple):
    codes: torch.Tensor  # int32 [..., columns, rows / 8]
    zeros: torch.Tensor  # int32 [..., groups, rows / 8]
    scales: torch.Tensor  # [..., groups, rows]


def dequantize_awq(packed: AwqTensors) -> torch.Tensor:
    """[..., rows, columns] in float32."""
    codes, zeros = (
        torch.stack([(words >> shift & 15).to(torch.int8) for shift in SHIFTS], dim=-1).flatten(-2)
        for words in packed[:2]
    )
    steps = codes.unflatten(-2, (zeros.shape[-2], -1)) - zeros[..., None, :]
    return (steps * packed.scales.float()[..., None, :]).flatten(-3, -2).mT
