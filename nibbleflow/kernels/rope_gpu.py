"""Bias, q/k norm, RoPE and the KV write as one Triton kernel."""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.integers import ceil_div
from nibbleflow.kernels.launch_gpu import pdl_launch_args, pdl_launch_dependents, pdl_wait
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
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    HAS_GATES: tl.constexpr,
    NORMALIZES_VALUES: tl.constexpr,
    HAS_VALUES: tl.constexpr,
    QKV_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(USE_PDL)
    HALF: tl.constexpr = HEAD_DIM // 2
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    PAIRS: tl.constexpr = ROTARY_DIM // 2
    pair = tl.arange(0, HALF)[None, :]
    if ROTARY_DIM == HEAD_DIM:
        column = pair
        partner = HALF
    else:  # the dimensions that RoPE leaves alone are paired too, and turned by an angle of zero
        column = tl.where(pair < PAIRS, pair, pair + PAIRS)
        partner = tl.where(pair < PAIRS, PAIRS, HALF - PAIRS)
    mask = head < NUM_HEADS + 2 * NUM_KV_HEADS
    part = (head >= NUM_HEADS).to(tl.int32) + (head >= NUM_HEADS + NUM_KV_HEADS).to(tl.int32)  # 0 q, 1 k, 2 v
    is_qk = part < 2
    slot = tl.load(slots + token).to(tl.int64)
    position = tl.load(positions + token)
    source_head = head
    if HAS_GATES:
        source_head += tl.minimum(head, NUM_HEADS)
    source_part = part
    if not HAS_VALUES:
        source_head -= tl.where(is_qk, 0, NUM_KV_HEADS)
        source_part = tl.minimum(part, 1)
    source = qkv + token * QKV_STRIDE + source_head * HEAD_DIM + column
    cos = tl.load(cos_sin + position * ROTARY_DIM + pair, pair < PAIRS, 1.0)
    sin = tl.load(cos_sin + position * ROTARY_DIM + PAIRS + pair, pair < PAIRS, 0.0)
    if relative_scales is not None:
        relative_scale = tl.load(relative_scales + source_part, mask, 0)
    if norms is not None:
        norm1 = tl.load(norms + part * HEAD_DIM + column, is_qk, 1).to(tl.float32)
        norm2 = tl.load(norms + part * HEAD_DIM + partner + column, is_qk, 1).to(tl.float32)
    pdl_wait(USE_PDL)  # the positions and slots were copied in before the step's first kernel
    x1 = tl.load(source, mask, 0).to(tl.float32)
    x2 = tl.load(source + partner, mask, 0).to(tl.float32)
    if relative_scales is not None:
        x1 = x1 * relative_scale
        x2 = x2 * relative_scale
    if bias is not None:
        x1 += tl.load(bias + head * HEAD_DIM + column, mask, 0).to(tl.float32)
        x2 += tl.load(bias + head * HEAD_DIM + partner + column, mask, 0).to(tl.float32)
    if norms is not None:
        mean_square = tl.sum(x1 * x1 + x2 * x2, axis=1, keep_dims=True) / HEAD_DIM
        inverse_rms = tl.rsqrt(mean_square + EPSILON)
        if not NORMALIZES_VALUES:
            inverse_rms = tl.where(is_qk, inverse_rms, 1.0)
        x1 *= inverse_rms * norm1
        x2 *= inverse_rms * norm2
    out1 = tl.where(is_qk, x1 * cos - x2 * sin, x1)
    out2 = tl.where(is_qk, x2 * cos + x1 * sin, x2)

    target = queries + (token * NUM_HEADS + head) * HEAD_DIM + column
    tl.store(target, out1, part == 0)
    tl.store(target + partner, out2, part == 0)
    kv_head = head - NUM_HEADS - (part - 1) * NUM_KV_HEADS
    cache_offset = (
        (slot // PAGE_SIZE * NUM_KV_HEADS + kv_head) * PAGE_SIZE + slot % PAGE_SIZE
    ) * HEAD_DIM + column
    tl.store(keys + cache_offset, out1, part == 1)
    tl.store(keys + cache_offset + partner, out2, part == 1)
    tl.store(values + cache_offset, out1, mask & (part == 2))
    tl.store(values + cache_offset + partner, out2, mask & (part == 2))


def rope_and_store_kv(
    qkv: torch.Tensor,
    epilogue: QkvEpilogue,
    positions: torch.Tensor,
    slots: torch.Tensor,
    cache: LayerCache,
) -> torch.Tensor:
    """Store keys and values in the cache and return the queries, as `rope.rope_and_store_kv` does."""
    _, num_kv_heads, _, head_dim = cache.keys.shape
    num_tokens = len(qkv)
    num_heads = qkv.shape[1] // head_dim - (2 if epilogue.has_values else 1) * num_kv_heads
    if epilogue.has_gates:
        num_heads //= 2
    queries = qkv.new_empty(num_tokens, num_heads, head_dim)
    grid = (num_tokens, ceil_div(num_heads + 2 * num_kv_heads, HEADS_PER_PROGRAM))
    _rope_and_store_kv[grid](
        qkv,
        epilogue.relative_scales,
        epilogue.bias,
        epilogue.norms,
        epilogue.cos_sin,
        positions,
        slots,
        cache.keys,
        cache.values,
        queries,
        EPSILON=epilogue.epsilon,
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        HEAD_DIM=head_dim,
        ROTARY_DIM=epilogue.cos_sin.shape[1],
        HAS_GATES=epilogue.has_gates,
        NORMALIZES_VALUES=epilogue.normalizes_values,
        HAS_VALUES=epilogue.has_values,
        QKV_STRIDE=qkv.shape[1],
        PAGE_SIZE=PAGE_SIZE,
        BLOCK_HEADS=HEADS_PER_PROGRAM,
        num_warps=2 if head_dim <= 256 else 4,
        **pdl_launch_args(),
    )
    return queries
