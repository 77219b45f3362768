"""Applies a recipe to a batch of matrices [matrices, rows, columns], and measures what it cost each row."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from nibbleflow.formats.nvfp4 import Packed, dequantize
from nibbleflow.kernels.fp4 import gptq_panel, packing
from nibbleflow.kernels.fp4.packing import MAX_CODE, MAX_SCALE
from nibbleflow.quantize.moments import Moments
from nibbleflow.quantize.recipes import gptq

SEARCH_SCALE = 256.0  # the largest block's max scale, which leaves the search room above it
SMALLEST_RANGE = 2.0**-20  # in place of zero, from which no scale follows


class Solution(NamedTuple):
    packed: Packed
    restored: torch.Tensor
    errors: torch.Tensor  # [4, matrices, rows]: squared error and size of the weights, then of the outputs


def scale_for(largest: torch.Tensor, top_scale: float = MAX_SCALE) -> torch.Tensor:
    # By a tensor, because CUDA divides by a number through its reciprocal, which rounds differently.
    return largest.where(largest > 0, SMALLEST_RANGE) / torch.full_like(largest, MAX_CODE * top_scale)


def solve(recipe: str, weight: torch.Tensor, moments: Sequence[Moments]) -> Solution:
    """A matrix holds all fused parts, so they share its global scale, as other engines need."""
    (pack, round_panel) = _kernels(weight.device)
    target = weight
    hessian = None
    squares = torch.stack([entry.squares for entry in moments])
    # The floor keeps inputs that calibration never saw from being rounded carelessly.
    mean = squares.mean(dim=1, keepdim=True)
    importance = (squares / mean).where(mean > 0, 1) + 1e-3
    if recipe == "gptq":
        hessian, pull = (
            torch.stack([getattr(entry, name) for entry in moments]) for name in ("hessian", "pull")
        )
        target = gptq.refit(weight, hessian, pull)
    global_scale = scale_for(target.abs().amax(dim=(1, 2)), MAX_SCALE if recipe == "max" else SEARCH_SCALE)
    codes, scales = pack(target, global_scale, None if recipe == "max" else importance)
    if hessian is not None:
        units = scales.float() * global_scale[:, None, None]
        rounded = gptq.round_with_error_propagation(target, hessian, units, round_panel)
        codes = packing.encode(rounded, scales, global_scale)
    restored = dequantize(packed := Packed(codes, scales, global_scale))

    def output_size(matrix: torch.Tensor) -> torch.Tensor:
        return (matrix * (matrix * importance[:, None] if hessian is None else matrix @ hessian)).sum(dim=2)

    sizes = [(restored - weight).square().sum(dim=2), weight.square().sum(dim=2)]
    return Solution(
        packed, restored, torch.stack([*sizes, output_size(restored - target), output_size(target)])
    )


def _kernels(
    device: torch.device,
) -> tuple[Callable[..., tuple[torch.Tensor, torch.Tensor]], Callable[..., None]]:
    if device.type == "cpu":
        return packing.pack, gptq_panel.round_panel
    from nibbleflow.kernels.fp4 import gptq_panel_gpu, packing_gpu

    return packing_gpu.pack, gptq_panel_gpu.round_panel
