"""Rounds a product's inputs to NVFP4 and back, as a Blackwell card's 4-bit tensor cores would see them."""

from collections.abc import Callable

import torch

from nibbleflow.kernels.fp4.packing import MAX_CODE, MAX_SCALE, nearest_value
from nibbleflow.kernels.gemm.linear import Linear
from nibbleflow.kernels.gemm.nvfp4_layout import BLOCK
from nibbleflow.kernels.routing import Routing


def round_inputs(inputs: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    """Block scales follow each row's values. The global one is fixed, so larger values are clipped."""
    blocks = inputs.float().unflatten(1, (-1, BLOCK))
    scales = (blocks.abs().amax(dim=2, keepdim=True) / (MAX_CODE * global_scale)).clamp_(max=MAX_SCALE)
    units = scales.to(torch.float8_e4m3fn).float() * global_scale
    return nearest_value(blocks / units.where(units > 0, 1)).mul_(units).flatten(1).to(inputs.dtype)


class W4A4Linear:
    """A matrix that sees its inputs in 4 bits. Fused parts and experts share the largest `input_scales`."""

    def __init__(
        self, matrix: Linear, input_scales: torch.Tensor, rounding: Callable[..., torch.Tensor]
    ) -> None:
        self._matrix = matrix
        self._input_scales = input_scales
        self._rounding = rounding
        self.relative_scales = matrix.relative_scales

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self._matrix.forward(self._rounded(inputs))

    def forward_experts(self, inputs: torch.Tensor, routing: Routing) -> torch.Tensor:
        return self._matrix.forward_experts(self._rounded(inputs), routing)

    def forward_experts_silu(self, inputs: torch.Tensor, routing: Routing) -> torch.Tensor | None:
        return self._matrix.forward_experts_silu(self._rounded(inputs), routing)

    def _rounded(self, inputs: torch.Tensor) -> torch.Tensor:
        return self._rounding(inputs, self._input_scales.amax())  # each time, for a reload changes them
