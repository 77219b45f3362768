"""W4A16 GEMMs, whose weights stay in NVFP4. `tiles` chooses among the five kernels."""

from collections.abc import Callable
from functools import cache, partial

import torch

from nibbleflow.kernels.gemm import tiles
from nibbleflow.kernels.gemm.nvfp4_layout import BLOCK, TILE_ROWS, Nvfp4Shape, Nvfp4Tensors
from nibbleflow.kernels.integers import ceil_div
from nibbleflow.kernels.nvrtc_gpu import CudaKernel, num_sms
from nibbleflow.kernels.routing import Routing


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
def _grouped_kernel(num_experts: int, gated: bool) -> CudaKernel:
    return CudaKernel("grouped_gemm", {"experts": num_experts, "gated": gated}, threads=384)


@cache
def _dequantize_kernel() -> CudaKernel:
    return CudaKernel("dequantize", {}, threads=256)


@cache
def _humming_gemms(shape: Nvfp4Shape) -> dict[tiles.HummingTile, Callable[..., torch.Tensor]]:
    """Compile each tile, and return its function of (tensors, inputs, out)."""
    from nibbleflow.kernels.gemm import humming_gpu  # takes a second, in which the weights can load

    kernels = humming_gpu.compile_humming_kernels(shape, map(tiles.humming_tuning, tiles.HUMMING_TILES))
    gemms = (partial(humming_gpu.launch_humming, kernel, shape) for kernel in kernels)
    return dict(zip(tiles.HUMMING_TILES, gemms, strict=True))


def _can_fuse_silu(shape: Nvfp4Shape) -> bool:
    return shape.rows % (2 * TILE_ROWS) == 0  # the up half must begin a tile


def _waits_for_routing(inputs: torch.Tensor, routing: Routing) -> bool:
    """Say whether the routing may be unfinished at launch. A row for each pair shows that it was used."""
    return len(inputs) == len(routing.experts)


def compile_gemms(shape: Nvfp4Shape, gated: bool) -> None:
    """Compile the slowest kernels for `shape` ahead of use, so that start-up can do so in parallel.

    `gated` says that the matrix is a fused gate and up projection.
    """
    if shape.experts:
        _grouped_kernel(shape.experts, gated and _can_fuse_silu(shape))
    else:
        _humming_gemms(shape)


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
        return _humming_gemms(self.shape)[choice](self.tensors, inputs, out)

    def forward_experts(self, inputs: torch.Tensor, routing: Routing) -> torch.Tensor:
        return self._run_experts(inputs, routing, gated=False)

    def forward_experts_silu(self, inputs: torch.Tensor, routing: Routing) -> torch.Tensor | None:
        return self._run_experts(inputs, routing, gated=True) if _can_fuse_silu(self.shape) else None

    def _run_experts(self, inputs: torch.Tensor, routing: Routing, gated: bool) -> torch.Tensor:
        if routing.groups:
            return self.grouped_gemm(inputs, routing, gated)
        return self.gemv(inputs, routing, self._expert_gemv, gated)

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
        self, inputs: torch.Tensor, routing: Routing | None, config: tiles.GemvConfig, gated: bool
    ) -> torch.Tensor:
        """Multiply each row by itself, or with a `routing` each pair."""
        experts = routing.experts if routing else None
        rows = self.shape.rows
        codes, scales, global_scale, relative_scales = self.tensors
        num_pairs = len(inputs) if experts is None else experts.numel()
        out_features = rows // 2 if gated else rows
        out = inputs.new_empty(num_pairs, out_features)
        waits_for_routing = routing is not None and _waits_for_routing(inputs, routing)
        code_steps = codes.shape[1]
        code_tiles = ceil_div(rows, TILE_ROWS)
        scale_steps = scales.shape[1]
        scale_tiles = scales.shape[2] // TILE_ROWS
        _gemv_kernel(config, self.shape, gated).launch(
            grid=(code_tiles * config.slices, num_pairs // len(inputs), len(inputs)),
            tensors=(inputs, codes, scales, global_scale, relative_scales, out, experts),
            ints=(waits_for_routing, out_features, code_steps, code_tiles, scale_steps, scale_tiles),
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

    def grouped_gemm(self, inputs: torch.Tensor, routing: Routing, gated: bool) -> torch.Tensor:
        """Run every expert's GEMM on its pairs in one launch. If `gated`, apply `act_and_mul` too."""
        groups = routing.groups
        assert groups
        num_pairs = routing.experts.numel()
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
            grid=(num_sms(), 1),
            tensors=(inputs, codes, scales, global_scale, relative_scales, out, groups.pairs, groups.counts),
            ints=(
                _waits_for_routing(inputs, routing),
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
