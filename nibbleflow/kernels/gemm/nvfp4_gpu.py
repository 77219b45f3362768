"""W4A16 GEMMs, whose weights stay in NVFP4. `tiles` chooses among the four kernels."""

from functools import cache

import torch

from nibbleflow.kernels.gemm import tiles
from nibbleflow.kernels.gemm.humming_gpu import compile_humming_kernels, launch_humming
from nibbleflow.kernels.gemm.nvfp4_layout import BLOCK, TILE_ROWS, Nvfp4Shape, Nvfp4Tensors
from nibbleflow.kernels.gemm.nvrtc_gpu import CudaKernel
from nibbleflow.kernels.integers import ceil_div
from nibbleflow.kernels.routing import ExpertGroups, Routing


@cache
def _num_sms() -> int:
    return torch.cuda.get_device_properties().multi_processor_count


@cache
def _skinny_kernel(config: tiles.SkinnyConfig) -> CudaKernel:
    return CudaKernel("skinny_gemm", config._asdict(), threads=32 * config.warps)


@cache
def _grouped_kernel(num_experts: int, gated: bool) -> CudaKernel:
    return CudaKernel("grouped_gemm", {"experts": num_experts, "gated": gated}, threads=384)


@cache
def _dequantize_kernel() -> CudaKernel:
    return CudaKernel("dequantize", {}, threads=256)


@cache
def _humming_kernels(shape: Nvfp4Shape) -> dict[tiles.HummingTile, torch.Tensor]:
    tunings = map(tiles.humming_tuning, tiles.HUMMING_TILES)
    return dict(zip(tiles.HUMMING_TILES, compile_humming_kernels(shape, tunings), strict=True))


def _can_fuse_silu(shape: Nvfp4Shape) -> bool:
    return shape.rows % (2 * TILE_ROWS) == 0  # the up half must begin a tile


def compile_gemms(shape: Nvfp4Shape, gated: bool) -> None:
    """Compile the slowest kernels for `shape` ahead of use, so that start-up can do so in parallel.

    `gated` says that the matrix is a fused gate and up projection.
    """
    if shape.experts:
        _grouped_kernel(shape.experts, gated and _can_fuse_silu(shape))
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

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        choice = self._choose_kernel(len(inputs), self.shape, _num_sms())
        if choice is None:
            return self.dequantized_gemm(inputs)
        if isinstance(choice, tiles.SkinnyConfig):
            return self.skinny_gemm(inputs, None, choice)
        out = inputs.new_empty(len(inputs), self.shape.rows)
        return launch_humming(_humming_kernels(self.shape)[choice], self.shape, self.tensors, inputs, out)

    def forward_experts(self, inputs: torch.Tensor, routing: Routing) -> torch.Tensor:
        num_pairs = routing.experts.numel()
        if routing.groups:
            return self.grouped_gemm(inputs, num_pairs, routing.groups, gated=False)
        config = tiles.choose_moe_skinny_config(num_pairs, self.shape, _num_sms())
        return self.skinny_gemm(inputs, routing.experts, config)

    def forward_experts_silu(self, inputs: torch.Tensor, routing: Routing) -> torch.Tensor | None:
        if routing.groups and _can_fuse_silu(self.shape):
            return self.grouped_gemm(inputs, routing.experts.numel(), routing.groups, gated=True)
        return None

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

    def skinny_gemm(
        self, inputs: torch.Tensor, experts: torch.Tensor | None, config: tiles.SkinnyConfig
    ) -> torch.Tensor:
        """Run the GEMM for a few tokens. With `experts` [tokens, top_k], each pair gets its own blocks."""
        _, rows, columns = self.shape
        codes, scales, global_scale, _ = self.tensors
        if experts is None:
            num_pairs = len(inputs)
            block_size = min(num_pairs, 8 * config.octets)
        else:
            num_pairs = experts.numel()
            block_size = 1
        out = inputs.new_empty(num_pairs, rows)
        pairs_per_input = num_pairs // len(inputs)
        k_steps = columns // BLOCK
        code_steps = codes.shape[1]
        scale_steps = scales.shape[1]
        scale_tiles = scales.shape[2] // TILE_ROWS
        _skinny_kernel(config).launch(
            grid=(ceil_div(rows, TILE_ROWS) * config.cluster, ceil_div(num_pairs, block_size)),
            tensors=(inputs, codes, scales, global_scale, out, experts),
            ints=(
                num_pairs,
                block_size,
                pairs_per_input,
                rows,
                k_steps,
                code_steps,
                scale_steps,
                scale_tiles,
            ),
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
        _grouped_kernel(num_experts, gated).launch(
            grid=(_num_sms(), 1),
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
