"""Attention for decoding rows in two passes: shared prefixes as matrix products, then each row's own tail.

All planning is in device arrays, so one CUDA graph serves every mix of prefixes and lengths.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nibbleflow.kernels import cascade_plan
from nibbleflow.kernels.attention import AttentionPlan
from nibbleflow.kernels.launch_gpu import await_inputs, overlapped
from nibbleflow.kernels.rope import PAGE, LayerCache
from nibbleflow.kernels.upload import Uploader

PIECE_FIELDS, ROW_FIELDS = tl.constexpr(cascade_plan.PIECE_FIELDS), tl.constexpr(cascade_plan.ROW_FIELDS)
PAGE_TOKENS = tl.constexpr(PAGE)


class Schedule(NamedTuple):
    tokens: int  # of the cache in each iteration
    warps: int
    stages: int


PIECE_HEADS, PIECE_SCHEDULE, PIECES_PER_SM = 64, Schedule(64, 4, 3), 2
FEW_TAILS, MANY_TAILS = Schedule(128, 4, 3), Schedule(32, 2, 3)


@triton.jit
def _walk(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    length: tl.tensor,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tl.tensor:
    """Online softmax, in base 2, of a tile of queries over `length` cached tokens."""
    HEADS: tl.constexpr = queries.shape[0]
    DIM: tl.constexpr = queries.shape[1]
    step = tl.arange(0, TOKENS)
    in_page = (step % PAGE_TOKENS * DIM)[:, None] + tl.arange(0, DIM)[None, :]
    peak, mass = tl.full([HEADS], -1e30, tl.float32), tl.zeros([HEADS], tl.float32)
    total = tl.zeros([HEADS, DIM], tl.float32)
    for first in range(0, length, TOKENS):
        seen = first + step < length
        page = tl.load(pages + (first + step) // PAGE_TOKENS, seen, 0).to(tl.int64)
        where = (page * (KV_HEADS * PAGE_TOKENS * DIM))[:, None] + in_page
        scores = tl.dot(queries, tl.trans(tl.load(keys + where, seen[:, None], 0)))
        scores = tl.where(seen[None, :], scores, -1e30)
        new_peak = tl.maximum(peak, tl.max(scores, axis=1) * SCALE)
        weights, decay = tl.exp2(scores * SCALE - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * decay + tl.sum(weights, axis=1)
        tile = tl.load(values + where, seen[:, None], 0)
        total = tl.dot(weights.to(tile.dtype), tile, total * decay[:, None])
    return total, peak, mass


@triton.jit
def _attend_pieces(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    count: tl.tensor,
    pieces: tl.tensor,
    members: tl.tensor,
    rows: tl.tensor,
    pages: tl.tensor,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    lane, column = tl.arange(0, LANES), tl.arange(0, DIM)[None, :]
    jobs = tl.load(count) * KV_HEADS  # the plan was copied in before the step's first kernel
    await_inputs(OVERLAP)
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        piece, kv_head = pieces + job // KV_HEADS * PIECE_FIELDS, job % KV_HEADS
        used = lane // GROUP < tl.load(piece + 1)
        row = tl.load(members + tl.load(piece) + lane // GROUP, used, 0)
        head, cached = kv_head * GROUP + lane % GROUP, kv_head * PAGE_TOKENS * DIM
        tile = tl.load(queries + ((row * KV_HEADS * GROUP + head) * DIM)[:, None] + column, used[:, None], 0)
        first_page, length = tl.load(piece + 2), tl.load(piece + 3) * PAGE_TOKENS
        total, peak, mass = _walk(
            tile, keys + cached, values + cached, pages + first_page, length, SCALE, KV_HEADS, TOKENS
        )
        place = (tl.load(rows + row * ROW_FIELDS + 2) + tl.load(piece + 4)) * KV_HEADS * GROUP + head
        tl.store(partials + (place * DIM)[:, None] + column, total / mass[:, None], used[:, None])
        tl.store(log_masses + place, peak + tl.log2(mass), used)


@triton.jit
def _attend_tails(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    rows: tl.tensor,
    pages: tl.tensor,
    out: tl.tensor,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, kv_head = tl.program_id(1), tl.program_id(0)
    lane, column = tl.arange(0, LANES), tl.arange(0, DIM)[None, :]
    used, head, cached = lane < GROUP, kv_head * GROUP + lane, kv_head * PAGE_TOKENS * DIM
    fields = rows + row * ROW_FIELDS
    first_page, length = tl.load(fields), tl.load(fields + 1)
    first_partial, partial_count = tl.load(fields + 2), tl.load(fields + 3)
    await_inputs(OVERLAP)
    where = ((row * KV_HEADS * GROUP + head) * DIM)[:, None] + column
    tile = tl.load(queries + where, used[:, None], 0)
    total, peak, mass = _walk(
        tile, keys + cached, values + cached, pages + first_page, length, SCALE, KV_HEADS, TOKENS
    )
    for partial in tl.range(first_partial, first_partial + partial_count, num_stages=4):
        place = partial * KV_HEADS * GROUP + head
        log_mass = tl.load(log_masses + place, used, 0)
        part = tl.load(partials + (place * DIM)[:, None] + column, used[:, None], 0).to(tl.float32)
        new_peak = tl.maximum(peak, log_mass)
        weight, decay = tl.exp2(log_mass - new_peak), tl.exp2(peak - new_peak)
        total = total * decay[:, None] + part * weight[:, None]
        peak, mass = new_peak, mass * decay + weight
    tl.store(
        out + where, total / tl.where(mass == 0, 1.0, mass)[:, None], used[:, None]
    )  # padding has no mass


class CascadeAttention:
    def __init__(self, like: torch.Tensor, heads: int, scale: float, max_rows: int, max_pages: int) -> None:
        """`like` is one layer's keys; `max_pages` is the most that one request can hold."""
        _, self._kv_heads, _, dim = like.shape
        group = heads // self._kv_heads
        self._sms = torch.cuda.get_device_properties(like.device).multi_processor_count if like.is_cuda else 8
        self._constants = (scale * math.log2(math.e), self._kv_heads, group, dim)
        self._tail_lanes = max(16, 1 << (group - 1).bit_length())
        self._piece_lanes = max(PIECE_HEADS, self._tail_lanes)
        self._tile_rows = self._piece_lanes // group
        self._wanted = max(1, self._sms * PIECES_PER_SM // self._kv_heads)
        partials = cascade_plan.most_partials(max_rows, self._wanted, self._tile_rows)
        self._partials = like.new_zeros(partials, heads, dim)
        self._log_masses = like.new_zeros(partials, heads, dtype=torch.float32)
        tables = cascade_plan.most_pieces(max_rows, self._wanted) * cascade_plan.PIECE_FIELDS + 8 * max_rows
        self._uploader = Uploader(like.device, tables + max_rows * max_pages + 64)

    def prepare(
        self, plan: AttentionPlan, rows: int
    ) -> Callable[[torch.Tensor, LayerCache, torch.Tensor], None]:
        cut = cascade_plan.cut_into_pieces(plan, rows, self._tile_rows, self._wanted)
        count, pieces, members, row_table, pages = self._uploader.send(cut)
        piece, tail = PIECE_SCHEDULE, FEW_TAILS if rows * self._kv_heads <= self._sms else MANY_TAILS
        wide = self._constants[3] > 128  # halve the tile, or it outgrows shared memory

        def attend(queries: torch.Tensor, cache: LayerCache, out: torch.Tensor) -> None:
            tensors = (queries, cache.keys, cache.values, self._partials, self._log_masses)
            _attend_pieces[(self._sms * PIECES_PER_SM,)](
                *(*tensors, count, pieces, members, row_table, pages),
                *(*self._constants, self._piece_lanes, piece.tokens >> wide),
                num_warps=piece.warps,
                num_stages=piece.stages,
                **overlapped(),
            )
            _attend_tails[(self._kv_heads, rows)](
                *(*tensors, row_table, pages, out, *self._constants, self._tail_lanes, tail.tokens >> wide),
                num_warps=tail.warps,
                num_stages=tail.stages,
                **overlapped(),
            )

        return attend
