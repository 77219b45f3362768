"""Bias, q/k norm, RoPE and the KV write in one pass."""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.launch_gpu import await_inputs, overlapped
from nibbleflow.kernels.rope import PAGE_SIZE, LayerCache, QkvEpilogue

HEADS_PER_PROGRAM = 8


@triton.jit
def _rope_and_store_kv(
    qkv: tl.tensor,
    relative_scales: tl.tensor,
    bias: tl.tensor,
    norms: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    queries: tl.tensor,
    EPSILON: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    HALF: tl.constexpr = DIM // 2
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = tl.arange(0, HALF)[None, :]
    inside = head < HEADS + 2 * KV_HEADS
    part = (head >= HEADS).to(tl.int32) + (head >= HEADS + KV_HEADS).to(tl.int32)  # 0 q, 1 k, 2 v
    turns = part < 2
    await_inputs(OVERLAP)
    slot = tl.load(slots + token).to(tl.int64)
    position = tl.load(positions + token)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM + column
    first = tl.load(source, inside, 0).to(tl.float32)
    second = tl.load(source + HALF, inside, 0).to(tl.float32)
    cos = tl.load(cos_sin + position * DIM + column)
    sin = tl.load(cos_sin + position * DIM + HALF + column)
    if relative_scales is not None:
        gain = tl.load(relative_scales + part)
        first = first * gain
        second = second * gain
    if bias is not None:
        first += tl.load(bias + head * DIM + column, inside, 0).to(tl.float32)
        second += tl.load(bias + head * DIM + HALF + column, inside, 0).to(tl.float32)
    if norms is not None:
        mean_square = tl.sum(first * first + second * second, axis=1, keep_dims=True) / DIM
        scale = tl.where(turns, tl.rsqrt(mean_square + EPSILON), 1.0)
        first *= scale * tl.load(norms + part * DIM + column, turns, 1).to(tl.float32)
        second *= scale * tl.load(norms + part * DIM + HALF + column, turns, 1).to(tl.float32)
    low = tl.where(turns, first * cos - second * sin, first)
    high = tl.where(turns, second * cos + first * sin, second)

    target = queries + (token * HEADS + head) * DIM + column
    tl.store(target, low, part == 0)
    tl.store(target + HALF, high, part == 0)
    kv_head = head - HEADS - (part - 1) * KV_HEADS
    cached = ((slot // PAGE_SIZE * KV_HEADS + kv_head) * PAGE_SIZE + slot % PAGE_SIZE) * DIM + column
    tl.store(keys + cached, low, part == 1)
    tl.store(keys + cached + HALF, high, part == 1)
    tl.store(values + cached, low, inside & (part == 2))
    tl.store(values + cached + HALF, high, inside & (part == 2))


def rope_and_store_kv(
    qkv: torch.Tensor,
    transform: QkvEpilogue,
    positions: torch.Tensor,
    slots: torch.Tensor,
    cache: LayerCache,
) -> torch.Tensor:
    _, kv_heads, _, dim = cache.keys.shape
    tokens = len(qkv)
    all_heads = qkv.shape[1] // dim
    heads = all_heads - 2 * kv_heads
    queries = qkv.new_empty(tokens, heads, dim)
    _rope_and_store_kv[(tokens, -(-all_heads // HEADS_PER_PROGRAM))](
        *(
            qkv,
            transform.relative_scales,
            transform.bias,
            transform.norms,
            transform.cos_sin,
            positions,
            slots,
        ),
        *(
            cache.keys,
            cache.values,
            queries,
            transform.epsilon,
            heads,
            kv_heads,
            dim,
            PAGE_SIZE,
            HEADS_PER_PROGRAM,
        ),
        num_warps=2,
        **overlapped(),
    )
    return queries
