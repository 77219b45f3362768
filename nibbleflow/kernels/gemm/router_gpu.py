"""The product of rows with a small 16-bit matrix, such as a router, without the delay of cuBLAS."""

from functools import cache
from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.gemm import linear, linear_gpu
from nibbleflow.kernels.integers import ceil_div, next_power_of_2
from nibbleflow.kernels.launch_gpu import pdl_launch_args, pdl_wait
from nibbleflow.kernels.portability import uses_portable_kernels

if TYPE_CHECKING:
    from nibbleflow.kernels.nvrtc_gpu import CudaKernel

MAX_LOGITS = 1024  # each has a program of its own
MAX_TILED_LOGITS = 65_536  # cuBLAS is faster for more
WARP_FEATURES = 256  # whose weights fit in a warp's registers
MAX_TILED_FEATURES = 16 * WARP_FEATURES
MAX_BLOCKS = 256


@triton.jit
def _router_logits(
    inputs: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute one logit. Its weights are on their way before the previous kernel ends."""
    expert = tl.program_id(0)
    token = tl.program_id(1)
    k = tl.arange(0, BLOCK_K)
    weights = tl.load(weight + expert * K + k, k < K, 0).to(tl.float32)
    pdl_wait(USE_PDL)
    row = tl.load(inputs + token * K + k, k < K, 0).to(tl.float32)
    tl.store(out + token * tl.num_programs(0) + expert, tl.sum(weights * row))


@cache
def _tiled_kernel(in_features: int) -> "CudaKernel":
    from nibbleflow.kernels.nvrtc_gpu import CudaKernel  # which Triton's interpreter does without

    warps = max(4, ceil_div(in_features, WARP_FEATURES))
    return CudaKernel("router", {"k": in_features, "warps": warps}, threads=32 * warps)


def _fits_tiled_kernel(weight: torch.Tensor) -> bool:
    num_experts, in_features = weight.shape
    return (
        weight.is_cuda
        and weight.dtype == torch.bfloat16
        and num_experts <= linear_gpu.MAX_ROUTER_ROWS
        and in_features <= MAX_TILED_FEATURES
        and in_features % 8 == 0
        and not uses_portable_kernels()
    )


def _tiled_logits(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    out = inputs.new_empty(len(inputs), len(weight), dtype=torch.float32)
    expert_tiles = ceil_div(len(weight), 16)
    token_tiles = min(ceil_div(len(inputs), 8), MAX_BLOCKS // expert_tiles)
    _tiled_kernel(weight.shape[1]).launch(
        grid=(expert_tiles, token_tiles), tensors=(inputs, weight, out), ints=(len(inputs), len(weight))
    )
    return out


def deterministic_logits(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Return inputs @ weight.T in float32, with bits that do not depend on the batch."""
    if _fits_tiled_kernel(weight):
        return _tiled_logits(inputs, weight)
    return linear_gpu.TritonLinear(weight).forward_as(inputs, torch.float32)


def compute_logits(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Return inputs @ weight.T in float32, as `linear.compute_logits` does."""
    num_rows, in_features = inputs.shape
    num_logits = num_rows * len(weight)
    if num_logits > MAX_LOGITS:
        is_tiled = num_logits <= MAX_TILED_LOGITS and _fits_tiled_kernel(weight)
        return _tiled_logits(inputs, weight) if is_tiled else linear.compute_logits(inputs, weight)
    out = inputs.new_empty(num_rows, len(weight), dtype=torch.float32)
    _router_logits[(len(weight), num_rows)](
        inputs, weight, out, K=in_features, BLOCK_K=next_power_of_2(in_features), **pdl_launch_args()
    )
    return out
