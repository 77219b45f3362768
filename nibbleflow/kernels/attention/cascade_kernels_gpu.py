"""Triton kernels for cascade attention: shared prefixes as GEMMs, and each decode row's own suffix.

The first is compute-bound and the second memory-bound, so they run at the same time.
The whole plan is in device arrays, so one CUDA graph serves any prefixes and lengths.
A tile is BLOCK_M query heads by BLOCK_N cached tokens. An LSE is a log-sum-exp, in base 2.
In latent attention, ROPE_DIM is set, and what is called a KV head is a group of query heads.
"""

import triton
import triton.language as tl

from nibbleflow.kernels.attention import cascade_plan
from nibbleflow.kernels.attention.tiles_gpu import load_queries, prefetch_pages, scores_of
from nibbleflow.kernels.launch_gpu import pdl_launch_dependents, pdl_wait
from nibbleflow.kernels.rope import PAGE_SIZE

ITEM_FIELDS = tl.constexpr(cascade_plan.ITEM_FIELDS)
ROW_FIELDS = tl.constexpr(cascade_plan.ROW_FIELDS)
PAGE_TOKENS = tl.constexpr(PAGE_SIZE)


@triton.jit
def _online_softmax(
    queries: tl.tensor,
    rope_queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    kv_head: tl.tensor,
    pages: tl.tensor,
    length: tl.tensor,
    first_seen: tl.tensor,
    SCALE: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Attend a tile of queries to `length` cached tokens. Return the unnormalized output, max and sum.

    With a window, each query sees the tokens from its `first_seen` on, and its sum is 0 if there are none.
    """
    BLOCK_M: tl.constexpr = queries.shape[0]
    HEAD_DIM: tl.constexpr = queries.shape[1]
    token = tl.arange(0, BLOCK_N)
    row_max = tl.full([BLOCK_M], -1e30, tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, HEAD_DIM], tl.float32)
    for start in range(0, length, BLOCK_N):
        mask = start + token < length
        page = tl.load(pages + (start + token) // PAGE_TOKENS, mask, 0)
        scores, kv, kv_offsets = scores_of(
            queries, rope_queries, keys, values, page, kv_head, mask, NUM_KV_HEADS, ROPE_DIM
        )
        scores = tl.where(mask[None, :], scores, -1e30)
        if WINDOW:
            is_seen = mask[None, :] & ((start + token)[None, :] >= first_seen)
            scores = tl.where(is_seen, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, axis=1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(weights, axis=1)
        if not ROPE_DIM:
            kv = tl.load(values + kv_offsets, mask[:, None], 0.0, cache_modifier=".cg").to(queries.dtype)
        acc = tl.dot(weights.to(kv.dtype), kv, acc * rescale[:, None])
    return acc, row_max, row_sum


@triton.jit
def attend_prefixes(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    counts: tl.tensor,
    items: tl.tensor,
    members: tl.tensor,
    row_table: tl.tensor,
    pages: tl.tensor,
    SCALE: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PREFETCHES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Store the partial results of every work item. A job is one work item for one KV head."""
    lane = tl.arange(0, BLOCK_M)
    column = tl.arange(0, HEAD_DIM)[None, :]
    num_jobs = tl.load(counts) * NUM_KV_HEADS  # the plan was copied in before the step's first kernel
    for job in range(tl.program_id(0), num_jobs, tl.num_programs(0)):
        item = items + job // NUM_KV_HEADS * ITEM_FIELDS
        kv_head = job % NUM_KV_HEADS
        mask = lane // GQA_GROUP < tl.load(item + 1)
        row = tl.load(members + tl.load(item) + lane // GQA_GROUP, mask, 0)
        head = kv_head * GQA_GROUP + lane % GQA_GROUP
        first_page = tl.load(item + 2)
        length = tl.load(item + 3)
        first_seen = (tl.load(row_table + row * ROW_FIELDS + 4) - WINDOW - tl.load(item + 5))[:, None]
        partial_index = (
            tl.load(row_table + row * ROW_FIELDS + 2) + tl.load(item + 4)
        ) * NUM_KV_HEADS * GQA_GROUP + head
        if PREFETCHES:
            prefetch_pages(
                keys, values, pages + first_page, length, kv_head, NUM_KV_HEADS, HEAD_DIM, ROPE_DIM, USE_PDL
            )
        pdl_wait(USE_PDL)
        q, rope_q = load_queries(queries, row * NUM_KV_HEADS * GQA_GROUP + head, mask, HEAD_DIM, ROPE_DIM)
        acc, row_max, row_sum = _online_softmax(
            q,
            rope_q,
            keys,
            values,
            kv_head,
            pages + first_page,
            length,
            first_seen,
            SCALE,
            NUM_KV_HEADS,
            ROPE_DIM,
            WINDOW,
            BLOCK_N,
        )
        if WINDOW:  # a row that sees nothing here keeps its max of -1e30, which merges with a weight of 0
            row_sum = tl.where(row_sum == 0, 1.0, row_sum)
        tl.store(
            partials + (partial_index * HEAD_DIM)[:, None] + column, acc / row_sum[:, None], mask[:, None]
        )
        tl.store(partial_lse + partial_index, row_max + tl.log2(row_sum), mask)
    pdl_wait(USE_PDL)  # for a program without a job


@triton.jit
def _add_partials(
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    first_partial: tl.tensor,
    num_partials: tl.tensor,
    head: tl.tensor,
    mask: tl.tensor,
    NUM_HEADS: tl.constexpr,
) -> tl.tensor:
    """Merge a row's partial results into its softmax state, and return the new output and sum."""
    HEAD_DIM: tl.constexpr = acc.shape[1]
    for partial in tl.range(first_partial, first_partial + num_partials, num_stages=4):
        partial_index = partial * NUM_HEADS + head
        lse = tl.load(partial_lse + partial_index, mask, 0)
        partial_out = tl.load(
            partials + (partial_index * HEAD_DIM)[:, None] + tl.arange(0, HEAD_DIM)[None, :], mask[:, None], 0
        )
        new_max = tl.maximum(row_max, lse)
        weight = tl.exp2(lse - new_max)
        rescale = tl.exp2(row_max - new_max)
        acc = acc * rescale[:, None] + partial_out.to(tl.float32) * weight[:, None]
        row_max = new_max
        row_sum = row_sum * rescale + weight
    return acc, row_sum


@triton.jit
def attend_suffixes(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    row_table: tl.tensor,
    pages: tl.tensor,
    out: tl.tensor,
    suffix_lse: tl.tensor,
    SCALE: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Attend one row and KV head to the row's suffix, then merge in its partial results.

    This starts beside `attend_prefixes`, which has already waited for the queries and the cache.
    With `suffix_lse`, `merge_states` does the merging: waiting programs would keep others from starting.
    """
    pdl_launch_dependents(USE_PDL)
    row = tl.program_id(1)
    kv_head = tl.program_id(0)
    lane = tl.arange(0, BLOCK_M)
    column = tl.arange(0, HEAD_DIM)[None, :]
    mask = lane < GQA_GROUP
    head = kv_head * GQA_GROUP + lane
    fields = row_table + row * ROW_FIELDS
    first_page = tl.load(fields)
    length = tl.load(fields + 1)
    first_partial = tl.load(fields + 2)
    num_partials = tl.load(fields + 3)
    query_index = row * NUM_KV_HEADS * GQA_GROUP + head
    q, rope_q = load_queries(queries, query_index, mask, HEAD_DIM, ROPE_DIM)
    acc, row_max, row_sum = _online_softmax(
        q,
        rope_q,
        keys,
        values,
        kv_head,
        pages + first_page,
        length,
        length - WINDOW,
        SCALE,
        NUM_KV_HEADS,
        ROPE_DIM,
        WINDOW,
        BLOCK_N,
    )
    if suffix_lse is None:
        pdl_wait(USE_PDL)
        acc, row_sum = _add_partials(
            acc,
            row_max,
            row_sum,
            partials,
            partial_lse,
            first_partial,
            num_partials,
            head,
            mask,
            NUM_KV_HEADS * GQA_GROUP,
        )
    else:
        tl.store(suffix_lse + query_index, row_max + tl.log2(row_sum), mask)
        if row == tl.num_programs(1) - 1:  # so that this kernel's end implies that of `attend_prefixes`
            pdl_wait(USE_PDL)
    acc /= tl.where(row_sum == 0, 1.0, row_sum)[:, None]  # a padding row's sum is 0
    tl.store(out + (query_index * HEAD_DIM)[:, None] + column, acc, mask[:, None])


@triton.jit
def merge_states(
    partials: tl.tensor,
    partial_lse: tl.tensor,
    row_table: tl.tensor,
    out: tl.tensor,
    suffix_lse: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Merge a row's partial results into its suffix's result, which is in `out`."""
    row = tl.program_id(1)
    head = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    first_partial = tl.load(row_table + row * ROW_FIELDS + 2)
    num_partials = tl.load(row_table + row * ROW_FIELDS + 3)
    pdl_wait(USE_PDL)
    if num_partials > 0:
        mask = head < NUM_HEADS
        query_index = row * NUM_HEADS + head
        row_out = out + (query_index * HEAD_DIM)[:, None] + tl.arange(0, HEAD_DIM)[None, :]
        acc = tl.load(row_out, mask[:, None], 0).to(tl.float32)
        row_max = tl.load(suffix_lse + query_index, mask, 0)
        row_sum = tl.full([BLOCK_M], 1, tl.float32)
        acc, row_sum = _add_partials(
            acc, row_max, row_sum, partials, partial_lse, first_partial, num_partials, head, mask, NUM_HEADS
        )
        tl.store(row_out, acc / row_sum[:, None], mask[:, None])


@triton.jit
def merge_partials(
    partials: tl.tensor,
    partial_lse: tl.tensor,
    row_table: tl.tensor,
    out: tl.tensor,
    HEAD_DIM: tl.constexpr,
    MAX_PARTIALS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Merge all of one head's partial results at once, for a row that has read nothing alone."""
    pdl_launch_dependents(USE_PDL)
    head = tl.program_id(0)
    row = tl.program_id(1)
    lane = tl.arange(0, MAX_PARTIALS)[:, None]
    column = tl.arange(0, HEAD_DIM)[None, :]
    partial_index = (tl.load(row_table + row * ROW_FIELDS + 2) + lane) * tl.num_programs(0) + head
    mask = lane < tl.load(row_table + row * ROW_FIELDS + 3)
    pdl_wait(USE_PDL)
    lse = tl.load(partial_lse + partial_index, mask, -1e30)
    partial_out = tl.load(partials + partial_index * HEAD_DIM + column, mask, 0).to(tl.float32)
    weights = tl.exp2(lse - tl.max(lse, axis=0, keep_dims=True))
    merged = tl.sum(partial_out * weights, axis=0, keep_dims=True) / tl.sum(weights, axis=0, keep_dims=True)
    tl.store(out + (row * tl.num_programs(0) + head) * HEAD_DIM + column, merged)
