"""W4A4 emulation: a GEMM's inputs are rounded to NVFP4 as Blackwell's FP4 tensor cores would see them."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from nibbleflow.kernels.fp4.packing import E2M1_MAX, MAX_SCALE, round_to_e2m1
from nibbleflow.kernels.gemm.linear import Linear
from nibbleflow.kernels.gemm.nvfp4_layout import BLOCK
from nibbleflow.kernels.routing import Routing


def round_inputs(inputs: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    """Quantize `inputs` [tokens, columns] to NVFP4, and dequantize them.

    Block scales follow each row's values. The global scale is fixed, so larger values are clipped.
    """
    blocks = inputs.float().unflatten(1, (-1, BLOCK))
    block_scales = (blocks.abs().amax(dim=2, keepdim=True) / (E2M1_MAX * global_scale)).clamp_(max=MAX_SCALE)
    scales = block_scales.to(torch.float8_e4m3fn).float() * global_scale
    return round_to_e2m1(blocks / scales.where(scales > 0, 1)).mul_(scales).flatten(1).to(inputs.dtype)


def round_inputs_to_fp8(inputs: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Quantize `inputs` to FP8 under a fixed scale, and dequantize them, as for an FP8 weight's GEMM."""
    codes = (inputs.float() / scale).clamp_(-MAX_SCALE, MAX_SCALE).to(torch.float8_e4m3fn)
    return codes.float().mul_(scale).to(inputs.dtype)


class InputRounding(NamedTuple):
    """Rounds a GEMM's inputs to NVFP4, or to FP8 if its weight is in FP8.

    Fused projections and experts all use the largest of their `input_scales`.
    """

    input_scales: torch.Tensor
    fake_quantize: Callable[..., torch.Tensor]

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        # The maximum is taken on every call, because a reload changes the scales.
        return self.fake_quantize(inputs, self.input_scales.amax())


class W4A4Linear:
    """A linear layer whose inputs are rounded first."""

    def __init__(self, linear: Linear, rounding: InputRounding) -> None:
        self._linear = linear
        self._round = rounding
        self.relative_scales = linear.relative_scales

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self._linear.forward(self._round(inputs))

    def forward_experts(self, inputs: torch.Tensor, routing: Routing) -> torch.Tensor:
        return self._linear.forward_experts(self._round(inputs), routing)

    def forward_experts_silu(self, inputs: torch.Tensor, routing: Routing) -> torch.Tensor | None:
        return self._linear.forward_experts_silu(self._round(inputs), routing)
