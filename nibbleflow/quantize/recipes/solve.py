"""Applies a recipe to a batch of weights [matrices, rows, columns], and measures each row's error."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

import torch

from nibbleflow.formats.fp8 import E4M3_MAX, PackedFp8, dequantize_fp8, encode_fp8
from nibbleflow.formats.nvfp4 import PackedNvfp4, dequantize
from nibbleflow.formats.quantization import FP8, NVFP4
from nibbleflow.kernels.fp4 import gptq_panel, packing
from nibbleflow.kernels.fp4.packing import MAX_SCALE
from nibbleflow.kernels.fp4.rounding import MIN_AMAX, global_scale_for, pack_kernel
from nibbleflow.quantize.recipes import gptq
from nibbleflow.quantize.statistics import InputStatistics

SEARCH_TOP_SCALE = 256.0  # the largest block's scale before the search, which leaves room above it


class Solution(NamedTuple):
    """A batch of quantized weights, and what quantizing cost."""

    packed: PackedNvfp4 | PackedFp8
    dequantized: torch.Tensor  # [matrices, rows, columns]
    squared_norms: torch.Tensor  # [4, matrices, rows]: weight error, weight, output error, output


def fp8_scale_for(amax: torch.Tensor) -> torch.Tensor:
    """Return the scale under which `amax` is the largest FP8 value."""
    return amax.where(amax > 0, MIN_AMAX) / torch.full_like(amax, E4M3_MAX)


def solve(
    recipe: str,
    weight: torch.Tensor,
    statistics: Sequence[InputStatistics],
    shared_amax: torch.Tensor | None = None,
    kind: str = NVFP4,
) -> Solution:
    """Quantize each matrix of `weight` with the recipe max, search or gptq.

    A matrix holds all fused parts, so they share its global scale, as other engines need. With
    `shared_amax`, all matrices share one. FP8 is so fine that its weights are only rounded to the nearest.
    """
    target = weight
    hessian = None
    importance = _column_importance(statistics)
    regularization = gptq.regularization_for(fmean(entry.num_tokens for entry in statistics))
    if recipe == "gptq":
        hessian = torch.stack([entry.hessian for entry in statistics])
        error_correlation = torch.stack([entry.error_correlation() for entry in statistics])
        target = gptq.refit(weight, hessian, error_correlation, regularization)
    amax = target.abs().amax(dim=(1, 2)) if shared_amax is None else shared_amax.expand(len(target))
    packed: PackedNvfp4 | PackedFp8
    if kind == FP8:
        scale = fp8_scale_for(amax)
        packed = PackedFp8(encode_fp8(target, scale[:, None, None]), scale[:, None].expand(target.shape[:2]))
        dequantized = dequantize_fp8(packed)
    else:
        packed = _round_to_nvfp4(target, amax, None if recipe == "max" else importance)
        if hessian is not None:
            scales = packed.block_scales.float() * packed.global_scale[:, None, None]
            round_panel = _panel_kernel(weight.device)
            rounded = gptq.round_with_error_propagation(target, hessian, scales, round_panel, regularization)
            packed = packed._replace(codes=packing.encode(rounded, packed.block_scales, packed.global_scale))
        dequantized = dequantize(packed)
    squared_norms = [
        (dequantized - weight).square().sum(dim=2),
        weight.square().sum(dim=2),
        _squared_output_norm(dequantized - target, importance, hessian),
        _squared_output_norm(target, importance, hessian),
    ]
    return Solution(packed, dequantized, torch.stack(squared_norms))


def _round_to_nvfp4(weight: torch.Tensor, amax: torch.Tensor, importance: torch.Tensor | None) -> PackedNvfp4:
    """Round each weight to the nearest code. With `importance`, the block scales are searched."""
    pack = pack_kernel(weight.device)
    global_scale = global_scale_for(amax, MAX_SCALE if importance is None else SEARCH_TOP_SCALE)
    return PackedNvfp4(*pack(weight, global_scale, importance), global_scale)


def _column_importance(statistics: Sequence[InputStatistics]) -> torch.Tensor:
    """Return the Hessians' diagonals [matrices, columns], each relative to its mean."""
    diagonal = torch.stack([entry.hessian_diagonal for entry in statistics])
    mean = diagonal.mean(dim=1, keepdim=True)
    # The floor keeps inputs that calibration never saw from being rounded carelessly.
    return (diagonal / mean).where(mean > 0, 1) + 1e-3


def _squared_output_norm(
    weight: torch.Tensor, importance: torch.Tensor, hessian: torch.Tensor | None
) -> torch.Tensor:
    """Return each row's w H wᵀ. Without a Hessian, `importance` stands in as a diagonal one."""
    if hessian is None:
        return (weight * (weight * importance[:, None])).sum(dim=2)
    return (weight * (weight @ hessian)).sum(dim=2)


def _panel_kernel(device: torch.device) -> Callable[..., None]:
    """Return the device's form of `gptq_panel.round_panel`."""
    if device.type == "cpu":
        return gptq_panel.round_panel
    from nibbleflow.kernels.fp4 import gptq_panel_gpu

    return gptq_panel_gpu.round_panel
