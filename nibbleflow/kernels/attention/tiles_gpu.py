"""The steps that the Triton attention kernels share: loading a tile of queries, and scoring it."""

import math

import triton
import triton.language as tl

from nibbleflow.kernels.launch_gpu import prefetch
from nibbleflow.kernels.rope import PAGE_SIZE
from nibbleflow.models.caches import AttentionShape

PAGE_TOKENS = tl.constexpr(PAGE_SIZE)
PREFETCH_PAGES = tl.constexpr(32)
MAX_LATENT_GROUP = 16  # query heads; a tile with more would not fit in registers


def shape_constants(shape: AttentionShape) -> dict[str, float]:
    """Return the constants that tell a kernel the shape. Latent attention's heads are taken in groups."""
    group = shape.heads // shape.kv_heads
    if shape.rope_dim:
        group = max(size for size in range(1, MAX_LATENT_GROUP + 1) if shape.heads % size == 0)
    return {
        "SCALE": shape.scale * math.log2(math.e),
        "NUM_KV_HEADS": shape.heads // group,
        "GQA_GROUP": group,
        "HEAD_DIM": shape.head_dim,
        "ROPE_DIM": shape.rope_dim,
        "WINDOW": shape.window or 0,
    }


@triton.jit
def load_queries(
    queries: tl.tensor, index: tl.tensor, mask: tl.tensor, HEAD_DIM: tl.constexpr, ROPE_DIM: tl.constexpr
) -> tl.tensor:
    """Return the query heads at `index`, and their RoPE part, which only latent attention has."""
    heads = queries + (index.to(tl.int64) * (HEAD_DIM + ROPE_DIM))[:, None]
    q = tl.load(heads + tl.arange(0, HEAD_DIM)[None, :], mask[:, None], 0, cache_modifier=".cg")
    rope_q = q
    if ROPE_DIM:
        rope_columns = HEAD_DIM + tl.arange(0, ROPE_DIM)[None, :]
        rope_q = tl.load(heads + rope_columns, mask[:, None], 0, cache_modifier=".cg")
    return q, rope_q


@triton.jit
def prefetch_pages(
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    length: tl.tensor,
    kv_head: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Start to fetch the first of the pages that hold `length` tokens, while earlier kernels still run."""
    KEY_DIM: tl.constexpr = ROPE_DIM if ROPE_DIM else HEAD_DIM
    ELEMENT_BYTES: tl.constexpr = keys.dtype.element_ty.primitive_bitwidth // 8
    index = tl.arange(0, PREFETCH_PAGES)
    mask = index * PAGE_TOKENS < length
    page = tl.load(pages + index, mask, 0).to(tl.int64)
    first_row = (page if ROPE_DIM else page * NUM_KV_HEADS + kv_head) * PAGE_TOKENS
    prefetch(keys + first_row * KEY_DIM, mask, PAGE_TOKENS * KEY_DIM * ELEMENT_BYTES, USE_PDL)
    prefetch(values + first_row * HEAD_DIM, mask, PAGE_TOKENS * HEAD_DIM * ELEMENT_BYTES, USE_PDL)


@triton.jit
def scores_of(
    q: tl.tensor,
    rope_q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page: tl.tensor,
    kv_head: tl.tensor,
    mask: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    ROPE_DIM: tl.constexpr,
) -> tl.tensor:
    """Score a block of cached tokens, given each one's page. Return the scores, and what was read and where.

    In latent attention, what was read is the values too.
    """
    HEAD_DIM: tl.constexpr = q.shape[1]
    offset = tl.arange(0, page.shape[0]) % PAGE_TOKENS
    column = tl.arange(0, HEAD_DIM)[None, :]
    if ROPE_DIM:
        slot = (page.to(tl.int64) * PAGE_TOKENS + offset)[:, None]
        kv_offsets = slot * HEAD_DIM + column
        rope_offsets = slot * ROPE_DIM + tl.arange(0, ROPE_DIM)[None, :]
        kv = tl.load(values + kv_offsets, mask[:, None], 0.0, cache_modifier=".cg").to(q.dtype)
        rope_k = tl.load(keys + rope_offsets, mask[:, None], 0.0, cache_modifier=".cg").to(q.dtype)
        scores = tl.dot(q, tl.trans(kv), tl.dot(rope_q, tl.trans(rope_k)))
    else:
        within_page = ((kv_head * PAGE_TOKENS + offset) * HEAD_DIM)[:, None] + column
        kv_offsets = (page.to(tl.int64) * (NUM_KV_HEADS * PAGE_TOKENS * HEAD_DIM))[:, None] + within_page
        kv = tl.load(keys + kv_offsets, mask[:, None], 0.0, cache_modifier=".cg").to(q.dtype)
        scores = tl.dot(q, tl.trans(kv))
    return scores, kv, kv_offsets
