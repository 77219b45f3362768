"""The grouped product for experts that are held in 16 bits."""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.product import DenseMatrix
from nibbleflow.kernels.routing import Routing

TILE_COLUMNS, TILE_DEPTH = 128, 64


@triton.jit(do_not_specialize=["pair_count", "size"])
def _multiply_experts(
    inputs: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    block_experts: tl.tensor,
    padded_pairs: tl.tensor,
    pair_count: int,
    size: int,
    PAIRS_PER_INPUT: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    block, row = tl.program_id(1), tl.arange(0, ROWS)
    if pairs is not None:
        if block * size >= tl.load(padded_pairs):
            return
        pair = tl.load(pairs + block * size + row, row < size, pair_count)
    else:
        pair = tl.where(row == 0, block, pair_count)
    pair = pair.to(tl.int64)[:, None]
    column, step = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, DEPTH)
    weight += tl.load(block_experts + block).to(tl.int64) * N * K + column * K
    inputs += pair // PAIRS_PER_INPUT * K
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, K, DEPTH):
        depth = first + step
        left = tl.load(inputs + depth[None, :], (pair < pair_count) & (depth[None, :] < K), 0)
        right = tl.load(weight + depth[:, None], (column < N) & (depth[:, None] < K), 0)
        total = tl.dot(left, right, total)
    tl.store(out + pair * N + column, total, (pair < pair_count) & (column < N))


class GpuDenseMatrix(DenseMatrix):
    def multiply_experts(self, inputs: torch.Tensor, routing: Routing) -> torch.Tensor:
        assert routing.blocks is not None
        (size, pairs, experts, padded_pairs), count = routing.blocks, routing.experts.numel()
        _, columns, depth = self.weight.shape
        out, rows = inputs.new_empty(count, columns), 16 if size <= 16 else 64 if size <= 64 else 128
        _multiply_experts[(-(-columns // TILE_COLUMNS), len(experts))](
            *(inputs, self.weight, out, pairs, experts, padded_pairs, count, size, count // len(inputs)),
            *(columns, depth, rows, TILE_COLUMNS, TILE_DEPTH),
            num_warps=8 if rows > 64 else 4,
        )
        return out
