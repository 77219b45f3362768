"""Attention whose every bit depends only on a token's own query, keys and values.

Each token walks its keys from the first on, a block at a time, whether it is in a prompt or decoding.
Rows that share a prefix walk it together, save their state unrounded, and go on alone.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.attention import deterministic_plan
from nibbleflow.kernels.attention.interface import Attend, AttentionPlan
from nibbleflow.kernels.launch_gpu import await_inputs, overlapped
from nibbleflow.kernels.rope import PAGE_SIZE, LayerCache
from nibbleflow.kernels.upload import Uploader

JOB_FIELDS = tl.constexpr(deterministic_plan.JOB_FIELDS)
PAGE_TOKENS = tl.constexpr(PAGE_SIZE)
PREFIX = tl.constexpr(deterministic_plan.PREFIX)
REST = tl.constexpr(deterministic_plan.REST)


class Schedule(NamedTuple):
    lanes: int  # query heads in a job
    warps: int
    stages: int


BLOCK_TOKENS = 64
TILE_SCHEDULE = Schedule(64, 4, 5)
TAIL_SCHEDULE = Schedule(16, 2, 3)
SPARE_PROGRAMS = 16  # for tiles that are not full; any beyond these wait for a program to come round


@triton.jit
def _attend_in_order(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    totals: tl.tensor,
    statistics: tl.tensor,
    count: tl.tensor,
    jobs: tl.tensor,
    members: tl.tensor,
    pages: tl.tensor,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    LANES: tl.constexpr,
    TAILS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    lane = tl.arange(0, LANES)
    column = tl.arange(0, DIM)[None, :]
    step = tl.arange(0, TOKENS)
    kv_head, job_count = tl.program_id(0), tl.load(count)  # the plan was copied in before the first kernel
    in_page = ((kv_head * PAGE_TOKENS + step % PAGE_TOKENS) * DIM)[:, None] + column
    await_inputs(OVERLAP)
    for number in range(tl.program_id(1), job_count, tl.num_programs(1)):
        job = jobs + number * JOB_FIELDS
        size = tl.load(job + 1)
        first_page = tl.load(job + 2)
        length = tl.load(job + 3)
        mode = tl.load(job + 6)
        first_borrowed = tl.load(job + 4)
        borrowed = tl.load(job + 5)
        used = lane // GROUP < size
        row = tl.load(members + tl.load(job) + lane // GROUP, used, 0)
        place = (row * KV_HEADS + kv_head) * GROUP + lane % GROUP
        cells = (place.to(tl.int64) * DIM)[:, None] + column
        tile = tl.load(queries + cells, used[:, None], 0)
        visible = length - tl.maximum(tl.where(mode == PREFIX, 0, size) - 1 - lane // GROUP, 0)
        if TAILS:
            resumed = lane // GROUP < tl.where(mode == REST, size, 0)
            total = tl.load(totals + cells, resumed[:, None], 0)
            peak = tl.load(statistics + 2 * place, resumed, -1e30)
            mass = tl.load(statistics + 2 * place + 1, resumed, 0)
        else:
            total = tl.zeros([LANES, DIM], tl.float32)
            peak = tl.full([LANES], -1e30, tl.float32)
            mass = tl.zeros([LANES], tl.float32)
        for first in range(0, length, TOKENS):
            seen = first + step < length
            index = (first + step) // PAGE_TOKENS
            index += tl.where(index < borrowed, first_borrowed, first_page - borrowed)
            page = tl.load(pages + index, seen, 0).to(tl.int64)
            where = (page * (KV_HEADS * PAGE_TOKENS * DIM))[:, None] + in_page
            block = tl.load(keys + where, seen[:, None], 0.0, cache_modifier=".cg").to(tile.dtype)
            scores = tl.where(
                (first + step)[None, :] < visible[:, None], tl.dot(tile, tl.trans(block)), -1e30
            )
            new_peak = tl.maximum(peak, tl.max(scores, axis=1) * SCALE)
            weights = tl.exp2(tl.fma(scores, SCALE, -new_peak[:, None]))
            decay = tl.exp2(peak - new_peak)
            # The order of a sum across threads follows the tile's shape, so it is made in fixed point.
            units = tl.sum((weights + 1).to(tl.int32, bitcast=True) - 0x3F800000, axis=1)
            peak = new_peak
            mass = tl.fma(mass, decay, units.to(tl.float32) * 2.0**-23)
            block = tl.load(values + where, seen[:, None], 0.0, cache_modifier=".cg").to(tile.dtype)
            total = tl.dot(weights.to(tile.dtype), block, total * decay[:, None])
        if mode == PREFIX:
            tl.store(totals + cells, total, used[:, None])
            tl.store(statistics + 2 * place, peak, used)
            tl.store(statistics + 2 * place + 1, mass, used)
        else:
            tl.store(out + cells, total / mass[:, None], used[:, None])


class DeterministicAttention:
    def __init__(
        self, like: torch.Tensor, heads: int, scale: float, max_rows: int, max_pages: int, max_prompt: int
    ) -> None:
        """`like` is one layer's keys; `max_pages` is the most that one request can hold."""
        _, self._kv_heads, _, dim = like.shape
        self._group = heads // self._kv_heads
        self._block = BLOCK_TOKENS >> (dim > 128)
        self._constants = (scale * math.log2(math.e), self._kv_heads, self._group, dim, self._block)
        self._state = [like.new_zeros(max_rows, heads, width, dtype=torch.float32) for width in (dim, 2)]
        tables = (2 * max_rows + max_prompt) * (deterministic_plan.JOB_FIELDS + 1)
        self._uploader = Uploader(like.device, tables + max_rows * max_pages + 64)

    def prepare(self, plan: AttentionPlan, rows: int) -> Attend:
        fewest_lanes = 1 << (self._group - 1).bit_length()
        tile, tail = (s._replace(lanes=max(s.lanes, fewest_lanes)) for s in (TILE_SCHEDULE, TAIL_SCHEDULE))
        tile_rows = tile.lanes // self._group
        jobs = deterministic_plan.list_jobs(plan, rows, tile_rows, self._block // PAGE_SIZE)
        tile_count, tiles, tail_count, tails, members, pages = self._uploader.send(jobs)
        programs = len(jobs.tiles) - rows + min(rows, rows // tile_rows + SPARE_PROGRAMS)
        launches = [(programs, tile_count, tiles, tile, False), (rows, tail_count, tails, tail, True)]

        def attend(queries: torch.Tensor, cache: LayerCache) -> torch.Tensor:
            out = torch.empty_like(queries)
            for size, count, table, schedule, are_tails in launches[: 1 + bool(rows)]:
                _attend_in_order[(self._kv_heads, size)](
                    *(queries, *cache, out, *self._state, count, table, members, pages),
                    *(*self._constants, schedule.lanes, are_tails),
                    num_warps=schedule.warps,
                    num_stages=schedule.stages,
                    **overlapped(),
                )
            return out

        return attend
