"""Triton GEMMs for 16-bit, FP8 and AWQ weights. Each sum runs along K in order, whatever the tile size."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.gemm.linear import linear
from nibbleflow.kernels.integers import ceil_div, next_power_of_2
from nibbleflow.kernels.launch_gpu import pdl_launch_args, pdl_wait, prefetch
from nibbleflow.kernels.portability import limit_stages
from nibbleflow.kernels.routing import Routing

GROUP_M = 16  # blocks of rows whose inputs stay in the L2 cache while the weights stream past
MIN_PROGRAMS = 96  # enough to keep most SMs busy
MOE_BLOCK_N = 128
MOE_BLOCK_K = 64


class GemmConfig(NamedTuple):
    """The tile sizes and launch configuration of a dense GEMM."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int


# Both are ordered from the largest tile to the smallest.
DENSE_CONFIGS = (
    GemmConfig(128, 256, 64, 8, 4),
    GemmConfig(128, 128, 64, 8, 4),
    GemmConfig(64, 128, 64, 4, 4),
    GemmConfig(64, 32, 128, 4, 4),
)
SMALL_BATCH_CONFIGS = (GemmConfig(16, 64, 128, 4, 4), GemmConfig(16, 32, 256, 4, 4))
ROUTER_CONFIG = GemmConfig(16, 16, 256, 2, 5)
MAX_ROUTER_ROWS = 512


@triton.jit
def _unpack_awq(words: tl.tensor) -> tl.tensor:
    """Unpack each int32 into eight 4-bit values, undoing AWQ's interleaved order."""
    index = tl.arange(0, 8)[None, None, :]
    nibbles = (words[:, :, None] >> (index % 2 * 16 + index // 2 * 4)) & 15
    return tl.reshape(nibbles, [words.shape[0], words.shape[1] * 8])


@triton.jit
def _gemm_tile(
    input_rows: tl.tensor,
    row_mask: tl.tensor,
    weight: tl.tensor,
    zeros: tl.tensor,
    scales: tl.tensor,
    expert: tl.tensor,
    tile_n: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Compute one float32 output tile.

    `input_rows` points at each row's first input. With `zeros`, `weight` holds AWQ's codes. With
    `scales` alone it is in FP8, which widens exactly, so its rows' scales are applied to the sums.
    """
    column = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    k_offsets = tl.arange(0, BLOCK_K)
    word = tile_n * (BLOCK_N // 8) + tl.arange(0, BLOCK_N // 8)[None, :]
    acc = tl.zeros([input_rows.shape[0], BLOCK_N], tl.float32)
    for k_start in range(0, K, BLOCK_K):
        k = k_start + k_offsets
        a = tl.load(input_rows + k[None, :], row_mask & (k[None, :] < K), 0)
        if zeros is None:
            weight_pointers = weight + (expert * N + column) * K + k[:, None]
            b = tl.load(weight_pointers, (column < N) & (k[:, None] < K), 0.0).to(a.dtype)
        else:
            group = expert * (K // GROUP_SIZE) + k_start // GROUP_SIZE
            codes = tl.load(weight + (expert * K + k[:, None]) * (N // 8) + word, word < N // 8, 0)
            quantized = _unpack_awq(codes) - _unpack_awq(
                tl.load(zeros + group * (N // 8) + word, word < N // 8, 0)
            )
            b = (quantized.to(tl.float32) * tl.load(scales + group * N + column, column < N, 0)).to(a.dtype)
        acc = tl.dot(a, b, acc)
    if zeros is None and scales is not None:
        acc *= tl.load(scales + expert * N + column, column < N, 0)
    return acc


@triton.jit(do_not_specialize=["num_tokens"])
def _dense_gemm(
    inputs: tl.tensor,
    weight: tl.tensor,
    zeros: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCHES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    if PREFETCHES:
        weight_row = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
        prefetch(weight + weight_row * K, weight_row < N, 2 * K, USE_PDL)
    pdl_wait(USE_PDL)
    first_row = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * BLOCK_M
    if first_row < num_tokens:
        row = (first_row + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
        tile_n = tl.program_id(1).to(tl.int64)
        row_mask = row < num_tokens
        column = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        acc = _gemm_tile(
            inputs + row * K, row_mask, weight, zeros, scales, 0, tile_n, N, K, GROUP_SIZE, BLOCK_N, BLOCK_K
        )
        tl.store(out + row * N + column, acc, row_mask & (column < N))


@triton.jit(do_not_specialize=["num_pairs", "capacity"])
def _moe_gemm(
    inputs: tl.tensor,
    weight: tl.tensor,
    zeros: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    num_pairs: int,
    capacity: int,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute one tile for a block of one expert's pairs. Without `pairs`, each block is a single pair."""
    tile_n = tl.program_id(0)
    block = tl.program_id(1)
    row = tl.arange(0, BLOCK_M)
    if pairs is not None:
        lane = tl.arange(0, BLOCK_EXPERTS)
        expert_blocks = tl.cdiv(tl.load(counts + lane, lane < NUM_EXPERTS, 0), BLOCK_M)
        is_earlier = tl.cumsum(expert_blocks) <= block
        expert = tl.sum(is_earlier.to(tl.int32))
        if expert >= NUM_EXPERTS:
            return
        row += (block - tl.sum(tl.where(is_earlier, expert_blocks, 0))) * BLOCK_M
        pair = tl.load(pairs + expert * capacity + row, row < tl.load(counts + expert), num_pairs)
    else:
        expert = tl.load(experts + block)
        pair = tl.where(row == 0, block, num_pairs)
    pair = pair.to(tl.int64)[:, None]
    input_rows = inputs + pair // PAIRS_PER_INPUT * K
    row_mask = pair < num_pairs
    acc = _gemm_tile(
        input_rows,
        row_mask,
        weight,
        zeros,
        scales,
        expert.to(tl.int64),
        tile_n,
        N,
        K,
        GROUP_SIZE,
        BLOCK_N,
        BLOCK_K,
    )
    column = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    tl.store(out + pair * N + column, acc, row_mask & (column < N))


class TritonLinear:
    """A `Linear` on the Triton GEMMs, which give a row the same bits in any batch.

    `weight` alone is [..., out_features, in_features]. With `scales` [..., out_features] it is in FP8. With
    `zeros` too, the three are as AWQ stores them.
    """

    relative_scales = None

    def __init__(
        self, weight: torch.Tensor, zeros: torch.Tensor | None = None, scales: torch.Tensor | None = None
    ) -> None:
        self._weight = weight
        self._zeros = zeros
        self._scales = scales
        if zeros is None or scales is None:
            self._out_features, self._in_features = weight.shape[-2:]
            self._group_size = 0
        else:
            self._out_features = scales.shape[-1]
            self._in_features = weight.shape[-2]
            self._group_size = self._in_features // scales.shape[-2]

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.forward_as(inputs, inputs.dtype)

    def forward_as(self, inputs: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Run `forward` with an output of `dtype`."""
        num_tokens = len(inputs)
        config = choose_config(num_tokens, self._out_features)
        out = inputs.new_empty(num_tokens, self._out_features, dtype=dtype)
        blocks_m = ceil_div(num_tokens, config.block_m)
        blocks_n = ceil_div(self._out_features, config.block_n)
        grid = (min(blocks_m, GROUP_M), blocks_n, ceil_div(blocks_m, GROUP_M))
        _dense_gemm[grid](
            inputs,
            self._weight,
            self._zeros,
            self._scales,
            out,
            num_tokens,
            N=self._out_features,
            K=self._in_features,
            GROUP_SIZE=self._group_size,
            BLOCK_M=config.block_m,
            BLOCK_N=config.block_n,
            BLOCK_K=math.gcd(config.block_k, self._group_size),  # a step stays within one AWQ group
            PREFETCHES=config is ROUTER_CONFIG and self._weight.itemsize == 2 and self._in_features % 8 == 0,
            num_warps=config.num_warps,
            num_stages=limit_stages(config.num_stages),
            **pdl_launch_args(),
        )
        return out

    def forward_experts(self, inputs: torch.Tensor, routing: Routing) -> torch.Tensor:
        num_experts = len(self._weight)
        num_pairs = routing.experts.numel()
        out = inputs.new_empty(num_pairs, self._out_features)
        block_m = _moe_block_m(num_pairs / num_experts)
        pairs, counts = routing.groups or (None, None)
        blocks_m = min(num_pairs, num_pairs // block_m + num_experts) if routing.groups else num_pairs
        grid = (ceil_div(self._out_features, MOE_BLOCK_N), blocks_m)
        _moe_gemm[grid](
            inputs,
            self._weight,
            self._zeros,
            self._scales,
            out,
            routing.experts,
            pairs,
            counts,
            num_pairs,
            capacity=len(routing.experts),
            NUM_EXPERTS=num_experts,
            BLOCK_EXPERTS=next_power_of_2(num_experts),
            PAIRS_PER_INPUT=num_pairs // len(inputs),
            N=self._out_features,
            K=self._in_features,
            GROUP_SIZE=self._group_size,
            BLOCK_M=block_m,
            BLOCK_N=MOE_BLOCK_N,
            BLOCK_K=math.gcd(MOE_BLOCK_K, self._group_size),
            num_warps=8 if block_m > 64 else 4,
        )
        return out

    def forward_experts_silu(self, inputs: torch.Tensor, routing: Routing) -> None:
        return None


class CublasLinear(TritonLinear):
    """A `Linear` whose dense GEMM is cuBLAS's, which is faster but orders its sums by the batch.

    Experts still run on Triton, since cuBLAS has no GEMM for them.
    """

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return linear(inputs, self._weight)


def choose_config(num_tokens: int, out_features: int) -> GemmConfig:
    """Return the largest tile that the tokens fill and that leaves most SMs something to do."""
    configs: Sequence[GemmConfig]
    if num_tokens <= 16 and out_features <= MAX_ROUTER_ROWS:
        return ROUTER_CONFIG
    if num_tokens <= 16:
        configs = SMALL_BATCH_CONFIGS
    else:
        configs = [config for config in DENSE_CONFIGS if config.block_m <= 64 or num_tokens > 64]
    for config in configs:
        if ceil_div(num_tokens, config.block_m) * ceil_div(out_features, config.block_n) >= MIN_PROGRAMS:
            return config
    return configs[-1]


def _moe_block_m(pairs_per_expert: float) -> int:
    if pairs_per_expert <= 12:
        return 16
    if pairs_per_expert <= 56:
        return 64
    return 128
