"""The grouped product for experts that are held in 16 bits."""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.product import DenseMatrix
from nibbleflow.kernels.routing import Routing

TILE_COLUMNS, TILE_DEPTH = 128, 64


@triton.jit(do_not_specialize=["pair_count", "capacity"])
def _multiply_experts(
    inputs: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    pair_count: int,
    capacity: int,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    block, row = tl.program_id(1), tl.arange(0, ROWS)
    if pairs is not None:
        lane = tl.arange(0, LANES)
        blocks = tl.cdiv(tl.load(counts + lane, lane < EXPERTS, 0), ROWS)
        earlier = tl.cumsum(blocks) <= block
        expert = tl.sum(earlier.to(tl.int32))
        if expert >= EXPERTS:
            return
        row += (block - tl.sum(tl.where(earlier, blocks, 0))) * ROWS
        pair = tl.load(pairs + expert * capacity + row, row < tl.load(counts + expert), pair_count)
    else:
        expert = tl.load(experts + block)
        pair = tl.where(row == 0, block, pair_count)
    pair = pair.to(tl.int64)[:, None]
    column, step = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, DEPTH)
    weight += expert.to(tl.int64) * N * K + column * K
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
        (experts, columns, depth), count = self.weight.shape, routing.experts.numel()
        out, load = inputs.new_empty(count, columns), count / experts
        rows = 16 if load <= 12 else 64 if load <= 56 else 128
        blocks = min(count, count // rows + experts) if routing.groups else count
        _multiply_experts[(-(-columns // TILE_COLUMNS), blocks)](
            *(inputs, self.weight, out, routing.experts, *(routing.groups or (None, None))),
            *(count, len(routing.experts), experts, 1 << (experts - 1).bit_length(), count // len(inputs)),
            *(columns, depth, rows, TILE_COLUMNS, TILE_DEPTH),
            num_warps=8 if rows > 64 else 4,
        )
        return out
