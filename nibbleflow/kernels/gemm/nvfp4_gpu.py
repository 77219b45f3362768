"""Products with weights that stay in NVFP4. `tiles` says which of four kernels takes which case."""

from functools import cache

import torch

from nibbleflow.kernels.gemm import tiles
from nibbleflow.kernels.gemm.humming_gpu import humming_kernels, launch_humming
from nibbleflow.kernels.gemm.nvfp4_layout import BLOCK, TILE_ROWS, Nvfp4Shape, Nvfp4Tensors
from nibbleflow.kernels.gemm.nvrtc_gpu import CudaKernel
from nibbleflow.kernels.routing import ExpertGroups, Routing


@cache
def _sm_count() -> int:
    return torch.cuda.get_device_properties().multi_processor_count


@cache
def _skinny_kernel(schedule: tiles.Skinny) -> CudaKernel:
    return CudaKernel("skinny_gemm", schedule._asdict(), threads=32 * schedule.warps)


@cache
def _grouped_kernel(experts: int, gated: bool) -> CudaKernel:
    return CudaKernel("grouped_gemm", {"experts": experts, "gated": gated}, threads=384)


@cache
def _widen_kernel() -> CudaKernel:
    return CudaKernel("widen", {}, threads=256)


@cache
def _humming_tiles(shape: Nvfp4Shape) -> dict[tiles.HummingTile, torch.Tensor]:
    tunings = map(tiles.humming_tuning, tiles.HUMMING_TILES)
    return dict(zip(tiles.HUMMING_TILES, humming_kernels(shape, tunings), strict=True))


def _can_gate(shape: Nvfp4Shape) -> bool:
    return shape.rows % (2 * TILE_ROWS) == 0  # the up half must begin a tile


def compile_gemms(shape: Nvfp4Shape, gated: bool) -> None:
    """The kernels that take long to compile, so that start-up can do them side by side."""
    if shape.experts:
        _grouped_kernel(shape.experts, gated and _can_gate(shape))
    else:
        _humming_tiles(shape)


class Nvfp4Linear:
    def __init__(self, shape: Nvfp4Shape, tensors: Nvfp4Tensors, deterministic: bool = False) -> None:
        self.shape = shape
        self.tensors = tensors
        self.relative_scales = tensors.relative_scales if tensors.relative_scales.shape[1] > 1 else None
        self._choose = tiles.fixed_order_kernel if deterministic else tiles.dense_kernel

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        choice = self._choose(len(inputs), self.shape, _sm_count())
        if choice is None:
            return self.widened(inputs)
        if isinstance(choice, tiles.Skinny):
            return self.skinny(inputs, None, choice)
        out = inputs.new_empty(len(inputs), self.shape.rows)
        return launch_humming(_humming_tiles(self.shape)[choice], self.shape, self.tensors, inputs, out)

    def forward_experts(self, inputs: torch.Tensor, routing: Routing) -> torch.Tensor:
        pairs = routing.experts.numel()
        if routing.groups:
            return self.grouped(inputs, pairs, routing.groups, False)
        return self.skinny(inputs, routing.experts, tiles.skinny_for_experts(pairs, self.shape, _sm_count()))

    def forward_experts_silu(self, inputs: torch.Tensor, routing: Routing) -> torch.Tensor | None:
        if routing.groups and _can_gate(self.shape):
            return self.grouped(inputs, routing.experts.numel(), routing.groups, True)
        return None

    def widened(self, inputs: torch.Tensor) -> torch.Tensor:
        (_, rows, columns) = self.shape
        (codes, scales, global_scale, _) = self.tensors
        weight = inputs.new_empty(rows, columns)
        steps = columns // BLOCK
        _widen_kernel().launch(
            (-(-steps // 16), -(-rows // TILE_ROWS)),
            (codes, scales, global_scale, weight),
            (rows, steps, scales.shape[2] // TILE_ROWS),
        )
        return torch.nn.functional.linear(inputs, weight)

    def skinny(
        self, inputs: torch.Tensor, experts: torch.Tensor | None, schedule: tiles.Skinny
    ) -> torch.Tensor:
        (_, rows, columns) = self.shape
        (codes, scales, global_scale, _) = self.tensors
        pairs, size = (
            (len(inputs), min(len(inputs), 8 * schedule.octets)) if experts is None else (experts.numel(), 1)
        )
        out = inputs.new_empty(pairs, rows)
        _skinny_kernel(schedule).launch(
            (-(-rows // TILE_ROWS) * schedule.cluster, -(-pairs // size)),
            (inputs, codes, scales, global_scale, out, experts),
            (
                *(pairs, size, pairs // len(inputs), rows, columns // BLOCK),
                *(codes.shape[1], scales.shape[1], scales.shape[2] // TILE_ROWS),
            ),
        )
        return out

    def grouped(self, inputs: torch.Tensor, pairs: int, groups: ExpertGroups, gated: bool) -> torch.Tensor:
        (experts, rows, columns) = self.shape
        (codes, scales, global_scale, relative_scales) = self.tensors
        out = inputs.new_empty(pairs, rows // 2 if gated else rows)
        _grouped_kernel(experts, gated).launch(
            (_sm_count(), 1),
            (inputs, codes, scales, global_scale, relative_scales, out, *groups),
            (
                *(groups.pairs.shape[1], pairs // len(inputs), out.shape[1], columns // BLOCK),
                *(codes.shape[1], -(-rows // TILE_ROWS), scales.shape[1], scales.shape[2] // TILE_ROWS),
            ),
        )
        return out
