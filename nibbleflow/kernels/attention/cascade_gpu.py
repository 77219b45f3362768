"""Attention for decoding rows in two kernels: shared prefixes as matrix products, and each row's own tail.

The first is bound by arithmetic and the second by memory, so they run at the same time.
All planning is in device arrays, so one CUDA graph serves every mix of prefixes and lengths.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.attention import cascade_plan
from nibbleflow.kernels.attention.interface import AttentionPlan
from nibbleflow.kernels.launch_gpu import await_inputs, overlapped, release_next
from nibbleflow.kernels.rope import PAGE_SIZE, LayerCache
from nibbleflow.kernels.upload import Uploader

PIECE_FIELDS = tl.constexpr(cascade_plan.PIECE_FIELDS)
ROW_FIELDS = tl.constexpr(cascade_plan.ROW_FIELDS)
PAGE_TOKENS = tl.constexpr(PAGE_SIZE)


class Schedule(NamedTuple):
    tokens: int  # of the cache in each iteration
    warps: int
    stages: int


PIECE_HEADS, PIECE_SCHEDULE = 64, Schedule(64, 4, 5)  # one program a multiprocessor leaves room for tails
TAIL_SCHEDULES = {
    1: Schedule(128, 4, 3),
    3: Schedule(32, 2, 2),
    math.inf: Schedule(16, 1, 3),
}  # by tails each
MERGE_HEADS = 16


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
    peak = tl.full([HEADS], -1e30, tl.float32)
    mass = tl.zeros([HEADS], tl.float32)
    total = tl.zeros([HEADS, DIM], tl.float32)
    for first in range(0, length, TOKENS):
        seen = first + step < length
        page = tl.load(pages + (first + step) // PAGE_TOKENS, seen, 0).to(tl.int64)
        where = (page * (KV_HEADS * PAGE_TOKENS * DIM))[:, None] + in_page
        tile = tl.load(keys + where, seen[:, None], 0.0, cache_modifier=".cg").to(queries.dtype)
        scores = tl.dot(queries, tl.trans(tile))
        scores = tl.where(seen[None, :], scores, -1e30)
        new_peak = tl.maximum(peak, tl.max(scores, axis=1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        mass = mass * decay + tl.sum(weights, axis=1)
        tile = tl.load(values + where, seen[:, None], 0.0, cache_modifier=".cg").to(queries.dtype)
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
    lane = tl.arange(0, LANES)
    column = tl.arange(0, DIM)[None, :]
    jobs = tl.load(count) * KV_HEADS  # the plan was copied in before the step's first kernel
    await_inputs(OVERLAP)
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        piece = pieces + job // KV_HEADS * PIECE_FIELDS
        kv_head = job % KV_HEADS
        used = lane // GROUP < tl.load(piece + 1)
        row = tl.load(members + tl.load(piece) + lane // GROUP, used, 0)
        head = kv_head * GROUP + lane % GROUP
        cached = kv_head * PAGE_TOKENS * DIM
        tile = tl.load(queries + ((row * KV_HEADS * GROUP + head) * DIM)[:, None] + column, used[:, None], 0)
        first_page = tl.load(piece + 2)
        length = tl.load(piece + 3) * PAGE_TOKENS
        total, peak, mass = _walk(
            tile, keys + cached, values + cached, pages + first_page, length, SCALE, KV_HEADS, TOKENS
        )
        place = (tl.load(rows + row * ROW_FIELDS + 2) + tl.load(piece + 4)) * KV_HEADS * GROUP + head
        tl.store(partials + (place * DIM)[:, None] + column, total / mass[:, None], used[:, None])
        tl.store(log_masses + place, peak + tl.log2(mass), used)


@triton.jit
def _add_partials(
    total: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    head: tl.tensor,
    used: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tensor:
    DIM: tl.constexpr = total.shape[1]
    for partial in tl.range(first, first + count, num_stages=4):
        place = partial * HEADS + head
        log_mass = tl.load(log_masses + place, used, 0)
        part = tl.load(partials + (place * DIM)[:, None] + tl.arange(0, DIM)[None, :], used[:, None], 0)
        new_peak = tl.maximum(peak, log_mass)
        weight = tl.exp2(log_mass - new_peak)
        decay = tl.exp2(peak - new_peak)
        total = total * decay[:, None] + part.to(tl.float32) * weight[:, None]
        peak = new_peak
        mass = mass * decay + weight
    return total, mass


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
    out_log_masses: tl.tensor,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Starts beside `_attend_pieces`, which has already waited for the queries and the cache.

    With `out_log_masses`, `_merge` does the merging: waiting programs would keep others from starting.
    """
    release_next(OVERLAP)
    row = tl.program_id(1)
    kv_head = tl.program_id(0)
    lane = tl.arange(0, LANES)
    column = tl.arange(0, DIM)[None, :]
    used = lane < GROUP
    head = kv_head * GROUP + lane
    cached = kv_head * PAGE_TOKENS * DIM
    fields = rows + row * ROW_FIELDS
    first_page = tl.load(fields)
    length = tl.load(fields + 1)
    first_partial = tl.load(fields + 2)
    partial_count = tl.load(fields + 3)
    place = row * KV_HEADS * GROUP + head
    tile = tl.load(queries + (place * DIM)[:, None] + column, used[:, None], 0, cache_modifier=".cg")
    total, peak, mass = _walk(
        tile, keys + cached, values + cached, pages + first_page, length, SCALE, KV_HEADS, TOKENS
    )
    if out_log_masses is None:
        await_inputs(OVERLAP)
        total, mass = _add_partials(
            total,
            peak,
            mass,
            partials,
            log_masses,
            first_partial,
            partial_count,
            head,
            used,
            KV_HEADS * GROUP,
        )
    else:
        tl.store(out_log_masses + place, peak + tl.log2(mass), used)
        if row == tl.num_programs(1) - 1:  # so that this kernel's end implies that of the pieces
            await_inputs(OVERLAP)
    total /= tl.where(mass == 0, 1.0, mass)[:, None]  # padding has no mass
    tl.store(out + (place * DIM)[:, None] + column, total, used[:, None])


@triton.jit
def _merge(
    partials: tl.tensor,
    log_masses: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    out_log_masses: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(1)
    head = tl.program_id(0) * LANES + tl.arange(0, LANES)
    first = tl.load(rows + row * ROW_FIELDS + 2)
    count = tl.load(rows + row * ROW_FIELDS + 3)
    await_inputs(OVERLAP)
    if count > 0:
        used = head < HEADS
        place = row * HEADS + head
        own = out + (place * DIM)[:, None] + tl.arange(0, DIM)[None, :]
        total = tl.load(own, used[:, None], 0).to(tl.float32)
        peak = tl.load(out_log_masses + place, used, 0)
        mass = tl.full([LANES], 1, tl.float32)
        total, mass = _add_partials(total, peak, mass, partials, log_masses, first, count, head, used, HEADS)
        tl.store(own, total / mass[:, None], used[:, None])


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
        self._wanted = max(1, self._sms // self._kv_heads)
        partials = cascade_plan.most_partials(max_rows, self._wanted, self._tile_rows)
        self._partials = like.new_zeros(partials, heads, dim, dtype=torch.bfloat16 if like.is_cuda else None)
        self._log_masses = like.new_zeros(partials, heads, dtype=torch.float32)
        self._own_log_masses = like.new_zeros(max_rows, heads, dtype=torch.float32)
        tables = cascade_plan.most_pieces(max_rows, self._wanted) * cascade_plan.PIECE_FIELDS + 8 * max_rows
        self._uploader = Uploader(like.device, tables + max_rows * max_pages + 64)

    def prepare(
        self, plan: AttentionPlan, rows: int
    ) -> Callable[[torch.Tensor, LayerCache, torch.Tensor], None]:
        cut = cascade_plan.cut_into_pieces(plan, rows, self._tile_rows, self._wanted)
        count, pieces, members, row_table, pages = self._uploader.send(cut)
        tails_each = rows * self._kv_heads / self._sms
        piece = PIECE_SCHEDULE
        tail = next(s for most, s in TAIL_SCHEDULES.items() if tails_each <= most)
        own_masses = self._own_log_masses if tails_each > 2 else None
        _, heads, dim = self._partials.shape
        wide = dim > 128  # halve the tile, or it outgrows shared memory

        def attend(queries: torch.Tensor, cache: LayerCache, out: torch.Tensor) -> None:
            tensors = (queries, cache.keys, cache.values, self._partials, self._log_masses)
            _attend_pieces[(self._sms,)](
                *(*tensors, count, pieces, members, row_table, pages),
                *(*self._constants, self._piece_lanes, piece.tokens >> wide),
                num_warps=piece.warps,
                num_stages=piece.stages,
                **overlapped(),
            )
            _attend_tails[(self._kv_heads, rows)](
                *(*tensors, row_table, pages, out, own_masses),
                *(*self._constants, self._tail_lanes, max(16, tail.tokens >> wide)),
                num_warps=tail.warps,
                num_stages=tail.stages,
                **overlapped(),
            )
            if own_masses is not None:
                _merge[(-(-heads // MERGE_HEADS), rows)](
                    *tensors[3:], row_table, out, own_masses, heads, dim, MERGE_HEADS, **overlapped()
                )

        return attend
