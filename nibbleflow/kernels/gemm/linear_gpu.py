"""Products with weights in 16 bits or AWQ. Each sum runs along the depth in order, whatever the tile."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.gemm.linear import linear
from nibbleflow.kernels.launch_gpu import await_inputs, overlapped
from nibbleflow.kernels.routing import Routing

ROW_BLOCKS_TOGETHER = 16  # whose inputs stay in the L2 cache while the weights stream past
ENOUGH_PROGRAMS = 96


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


DENSE_TILES = (
    Tile(128, 256, 64, 8, 4),
    Tile(128, 128, 64, 8, 4),
    Tile(64, 128, 64, 4, 4),
    Tile(64, 32, 128, 4, 4),
)
FEW_ROWS_TILES = (Tile(16, 64, 128, 4, 4), Tile(16, 32, 256, 4, 4))


@triton.jit
def _nibbles(words: tl.tensor) -> tl.tensor:
    place = tl.arange(0, 8)[None, None, :]
    found = (words[:, :, None] >> (place % 2 * 16 + place // 2 * 4)) & 15
    return tl.reshape(found, [words.shape[0], words.shape[1] * 8])


@triton.jit
def _tile_product(
    rows: tl.tensor,
    live: tl.tensor,
    weight: tl.tensor,
    zeros: tl.tensor,
    scales: tl.tensor,
    expert: tl.tensor,
    tile: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """`rows` points at each row's first input. With `scales`, `weight` holds AWQ's codes."""
    column = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    step = tl.arange(0, DEPTH)
    word = tile * (COLUMNS // 8) + tl.arange(0, COLUMNS // 8)[None, :]
    total = tl.zeros([rows.shape[0], COLUMNS], tl.float32)
    for first in range(0, K, DEPTH):
        depth = first + step
        left = tl.load(rows + depth[None, :], live & (depth[None, :] < K), 0)
        if scales is None:
            stored = weight + (expert * N + column) * K + depth[:, None]
            right = tl.load(stored, (column < N) & (depth[:, None] < K), 0)
        else:
            group = expert * (K // GROUP) + first // GROUP
            codes = tl.load(weight + (expert * K + depth[:, None]) * (N // 8) + word, word < N // 8, 0)
            steps = _nibbles(codes) - _nibbles(tl.load(zeros + group * (N // 8) + word, word < N // 8, 0))
            right = (steps.to(tl.float32) * tl.load(scales + group * N + column, column < N, 0)).to(
                left.dtype
            )
        total = tl.dot(left, right, total)
    return total


@triton.jit(do_not_specialize=["row_count"])
def _multiply(
    inputs: tl.tensor,
    weight: tl.tensor,
    zeros: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    row_count: int,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    first = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * ROWS
    if first < row_count:
        row = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        tile = tl.program_id(1).to(tl.int64)
        live = row < row_count
        column = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        total = _tile_product(
            inputs + row * K, live, weight, zeros, scales, 0, tile, N, K, GROUP, COLUMNS, DEPTH
        )
        tl.store(out + row * N + column, total, live & (column < N))


@triton.jit(do_not_specialize=["pair_count", "capacity"])
def _multiply_experts(
    inputs: tl.tensor,
    weight: tl.tensor,
    zeros: tl.tensor,
    scales: tl.tensor,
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
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    block = tl.program_id(1)
    row = tl.arange(0, ROWS)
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
    rows = inputs + pair // PAIRS_PER_INPUT * K
    live = pair < pair_count
    total = _tile_product(
        rows, live, weight, zeros, scales, expert.to(tl.int64), tile, N, K, GROUP, COLUMNS, DEPTH
    )
    column = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + pair * N + column, total, live & (column < N))


class TritonLinear:
    """`weight` alone is [..., rows, columns]. With `zeros` and `scales`, the three are as AWQ stores them."""

    relative_scales = None

    def __init__(
        self, weight: torch.Tensor, zeros: torch.Tensor | None = None, scales: torch.Tensor | None = None
    ) -> None:
        self._tensors = (weight, zeros, scales)
        if scales is None:
            self._shape = (*weight.shape[-2:], 0)
        else:
            self._shape = (scales.shape[-1], weight.shape[-2], weight.shape[-2] // scales.shape[-2])

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.forward_as(inputs, inputs.dtype)

    def forward_as(self, inputs: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        count = len(inputs)
        (columns, _, group) = self._shape
        tile = dense_tile(count, columns)
        out = inputs.new_empty(count, columns, dtype=dtype)
        blocks = -(-count // tile.rows)
        _multiply[
            (min(blocks, ROW_BLOCKS_TOGETHER), -(-columns // tile.columns), -(-blocks // ROW_BLOCKS_TOGETHER))
        ](
            *(inputs, *self._tensors, out, count, *self._shape, tile.rows, tile.columns),
            math.gcd(tile.depth, group),  # a step stays within one group
            num_warps=tile.warps,
            num_stages=tile.stages,
            **overlapped(),
        )
        return out

    def forward_experts(self, inputs: torch.Tensor, routing: Routing) -> torch.Tensor:
        experts = len(self._tensors[0])
        (columns, _, group) = self._shape
        count = routing.experts.numel()
        out = inputs.new_empty(count, columns)
        load = count / experts
        rows = 16 if load <= 12 else 64 if load <= 56 else 128
        blocks = min(count, count // rows + experts) if routing.groups else count
        _multiply_experts[(-(-columns // 128), blocks)](
            *(inputs, *self._tensors, out, routing.experts, *(routing.groups or (None, None))),
            *(count, len(routing.experts), experts, 1 << (experts - 1).bit_length(), count // len(inputs)),
            *(*self._shape, rows, 128, math.gcd(64, group)),
            num_warps=8 if rows > 64 else 4,
        )
        return out

    def forward_experts_silu(self, inputs: torch.Tensor, routing: Routing) -> None:
        return None


class CublasLinear(TritonLinear):
    """cuBLAS is faster, but orders its sums by the batch. It has no product for experts."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return linear(inputs, self._tensors[0])


def dense_tile(rows: int, columns: int) -> Tile:
    """The largest that the rows fill, and that leaves most multiprocessors something to do."""
    tiles = FEW_ROWS_TILES if rows <= 16 else [tile for tile in DENSE_TILES if tile.rows <= 64 or rows > 64]
    busy = (t for t in tiles if -(-rows // t.rows) * -(-columns // t.columns) >= ENOUGH_PROGRAMS)
    return next(busy, tiles[-1])


def compute_logits(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return TritonLinear(weight).forward_as(inputs, torch.float32)
