"""W4A16 GEMMs, whose weights stay in NVFP4. `tiles` chooses among the five kernels."""

from functools import cache

import torch

from nibbleflow.kernels.gemm import humming_gpu, tiles
from nibbleflow.kernels.gemm.expert_bits_gpu import spread_bits
from nibbleflow.kernels.gemm.humming_gpu import compile_humming_kernels, launch_humming
from nibbleflow.kernels.gemm.nvfp4_layout import BLOCK, TILE_ROWS, Nvfp4Shape, Nvfp4Tensors
from nibbleflow.kernels.integers import ceil_div
from nibbleflow.kernels.nvrtc_gpu import CudaKernel, num_sms
from nibbleflow.kernels.routing import ExpertGroups, Routing


@cache
def _gemv_kernel(config: tiles.GemvConfig, shape: Nvfp4Shape, gated: bool) -> CudaKernel:
    defines = config._asdict() | {
        "k_steps": shape.columns // BLOCK,
        "gated": gated,
        "of_experts": shape.experts > 0,
    }
    return CudaKernel("gemv", defines, threads=128 * config.splits // config.parts)


@cache
def _skinny_kernel(config: tiles.SkinnyConfig) -> CudaKernel:
    return CudaKernel("skinny_gemm", config._asdict(), threads=32 * config.warps)


@cache
def _grouped_kernel(num_experts: int, gated: bool, parts: int) -> CudaKernel:
    return CudaKernel("grouped_gemm", {"experts": num_experts, "gated": gated, "parts": parts}, threads=384)


@cache
def _dequantize_kernel() -> CudaKernel:
    return CudaKernel("dequantize", {}, threads=256)


@cache
def _humming_kernels(shape: Nvfp4Shape) -> dict[tiles.HummingTile, torch.Tensor]:
    tunings = map(tiles.humming_tuning, tiles.HUMMING_TILES)
    return dict(zip(tiles.HUMMING_TILES, compile_humming_kernels(shape, tunings), strict=True))


def _can_fuse_silu(shape: Nvfp4Shape) -> bool:
    return shape.rows % (2 * TILE_ROWS) == 0  # the up half must begin a tile


def repack(shape: Nvfp4Shape, codes: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Convert a checkpoint's codes and scales to the layout of these kernels."""
    new_codes, new_scales = humming_gpu.repack(shape, codes, scales)
    return spread_bits(new_codes) if shape.experts else new_codes, new_scales


def compile_gemms(shape: Nvfp4Shape, gated: bool) -> None:
    """Compile the slowest kernels for `shape` ahead of use, so that start-up can do so in parallel.

    `gated` says that the matrix is a fused gate and up projection.
    """
    if shape.experts:
        for parts in tiles.GROUPED_PARTS:
            _grouped_kernel(shape.experts, gated and _can_fuse_silu(shape), parts)
    else:
        _humming_kernels(shape)


class Nvfp4Linear:
    """A `Linear` with NVFP4 weights and bf16 inputs."""

    def __init__(self, shape: Nvfp4Shape, tensors: Nvfp4Tensors, deterministic: bool = False) -> None:
        self.shape = shape
        self.tensors = tensors
        self.relative_scales = tensors.relative_scales if tensors.relative_scales.shape[1] > 1 else None
        self._choose_kernel = (
            tiles.choose_deterministic_kernel if deterministic else tiles.choose_dense_kernel
        )
        self._expert_gemv = tiles.choose_expert_gemv(deterministic)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        choice = self._choose_kernel(len(inputs), self.shape, num_sms())
        if choice is None:
            return self.dequantized_gemm(inputs)
        if isinstance(choice, tiles.GemvConfig):
            return self.gemv(inputs, None, choice, gated=False)
        if isinstance(choice, tiles.SkinnyConfig):
            return self.skinny_gemm(inputs, choice)
        out = inputs.new_empty(len(inputs), self.shape.rows)
        return launch_humming(_humming_kernels(self.shape)[choice], self.shape, self.tensors, inputs, out)

    def forward_experts(self, inputs: torch.Tensor, routing: Routing) -> torch.Tensor:
        return self._run_experts(inputs, routing, gated=False)

    def forward_experts_silu(self, inputs: torch.Tensor, routing: Routing) -> torch.Tensor | None:
        return self._run_experts(inputs, routing, gated=True) if _can_fuse_silu(self.shape) else None

    def _run_experts(self, inputs: torch.Tensor, routing: Routing, gated: bool) -> torch.Tensor:
        if routing.groups:
            return self.grouped_gemm(inputs, routing.experts.numel(), routing.groups, gated)
        return self.gemv(inputs, routing.experts, self._expert_gemv, gated)

    def dequantized_gemm(self, inputs: torch.Tensor) -> torch.Tensor:
        """Dequantize the weights into a temporary bf16 matrix, and run cuBLAS on it."""
        _, rows, columns = self.shape
        codes, scales, global_scale, _ = self.tensors
        weight = inputs.new_empty(rows, columns)
        k_steps = columns // BLOCK
        scale_tiles = scales.shape[2] // TILE_ROWS
        _dequantize_kernel().launch(
            grid=(ceil_div(k_steps, 16), ceil_div(rows, TILE_ROWS)),
            tensors=(codes, scales, global_scale, weight),
            ints=(rows, k_steps, scale_tiles),
        )
        return torch.nn.functional.linear(inputs, weight)

    def gemv(
        self, inputs: torch.Tensor, experts: torch.Tensor | None, config: tiles.GemvConfig, gated: bool
    ) -> torch.Tensor:
        """Multiply each row by itself, or with `experts` [tokens, top_k] each pair."""
        rows = self.shape.rows
        codes, scales, global_scale, relative_scales = self.tensors
        num_pairs = len(inputs) if experts is None else experts.numel()
        out_features = rows // 2 if gated else rows
        out = inputs.new_empty(num_pairs, out_features)
        pairs_per_input = num_pairs // len(inputs)
        # A row for each pair comes from a kernel that has already waited for the routing.
        waits_for_experts = experts is not None and len(inputs) == len(experts)
        code_steps = codes.shape[1]
        code_tiles = ceil_div(rows, TILE_ROWS)
        scale_steps = scales.shape[1]
        scale_tiles = scales.shape[2] // TILE_ROWS
        _gemv_kernel(config, self.shape, gated).launch(
            grid=(code_tiles * config.slices, num_pairs),
            tensors=(inputs, codes, scales, global_scale, relative_scales, out, experts),
            ints=(
                waits_for_experts,
                pairs_per_input,
                out_features,
                code_steps,
                code_tiles,
                scale_steps,
                scale_tiles,
            ),
        )
        return out

    def skinny_gemm(self, inputs: torch.Tensor, config: tiles.SkinnyConfig) -> torch.Tensor:
        """Run the dense GEMM for a few tokens."""
        _, rows, columns = self.shape
        codes, scales, global_scale, _ = self.tensors
        out = inputs.new_empty(len(inputs), rows)
        scale_tiles = scales.shape[2] // TILE_ROWS
        _skinny_kernel(config).launch(
            grid=(ceil_div(rows, TILE_ROWS) * config.cluster, ceil_div(len(inputs), 8 * config.octets)),
            tensors=(inputs, codes, scales, global_scale, out),
            ints=(len(inputs), rows, columns // BLOCK, scale_tiles),
        )
        return out

    def grouped_gemm(
        self, inputs: torch.Tensor, num_pairs: int, groups: ExpertGroups, gated: bool
    ) -> torch.Tensor:
        """Run every expert's GEMM on its pairs in one launch. If `gated`, apply `act_and_mul` too."""
        num_experts, rows, columns = self.shape
        codes, scales, global_scale, relative_scales = self.tensors
        out_features = rows // 2 if gated else rows
        out = inputs.new_empty(num_pairs, out_features)
        capacity = groups.pairs.shape[1]
        pairs_per_input = num_pairs // len(inputs)
        k_steps = columns // BLOCK
        code_steps = codes.shape[1]
        code_tiles = ceil_div(rows, TILE_ROWS)
        scale_steps = scales.shape[1]
        scale_tiles = scales.shape[2] // TILE_ROWS
        _grouped_kernel(num_experts, gated, tiles.choose_grouped_parts(num_pairs, num_experts)).launch(
            grid=(num_sms(), 1),
            tensors=(inputs, codes, scales, global_scale, relative_scales, out, groups.pairs, groups.counts),
            ints=(
                capacity,
                pairs_per_input,
                out_features,
                k_steps,
                code_steps,
                code_tiles,
                scale_steps,
                scale_tiles,
            ),
        )
        return out
