"""Triton kernels for the steps around latent attention. They read and write views in place."""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.integers import ceil_div, next_power_of_2
from nibbleflow.kernels.latent import LatentRope
from nibbleflow.kernels.launch_gpu import pdl_launch_args, pdl_wait
from nibbleflow.kernels.rope import LayerCache

HEADS_PER_PROGRAM = 16
GEMM_TILE = 64


@triton.jit
def _rope_and_store_latent(
    rope_queries: tl.tensor,
    rope_keys: tl.tensor,
    latents: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Turn some heads of one token. Its first program also writes the cache."""
    PAIRS: tl.constexpr = ROPE_DIM // 2
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pair = tl.arange(0, PAIRS)[None, :]
    first = 2 * pair if IS_INTERLEAVED else pair
    second = first + (1 if IS_INTERLEAVED else PAIRS)
    mask = head < NUM_HEADS
    pdl_wait(USE_PDL)
    angles = cos_sin + tl.load(positions + token) * ROPE_DIM + pair
    cos = tl.load(angles)
    sin = tl.load(angles + PAIRS)
    source = rope_queries + (token * NUM_HEADS + head) * QUERY_STRIDE
    x1 = tl.load(source + first, mask, 0).to(tl.float32)
    x2 = tl.load(source + second, mask, 0).to(tl.float32)
    target = out + (token * NUM_HEADS + head) * OUT_STRIDE + pair
    tl.store(target, x1 * cos - x2 * sin, mask)
    tl.store(target + PAIRS, x2 * cos + x1 * sin, mask)
    if tl.program_id(1) == 0:
        slot = tl.load(slots + token).to(tl.int64)
        k1 = tl.load(rope_keys + token * KEY_STRIDE + first).to(tl.float32)
        k2 = tl.load(rope_keys + token * KEY_STRIDE + second).to(tl.float32)
        tl.store(keys + slot * ROPE_DIM + pair, k1 * cos - k2 * sin)
        tl.store(keys + slot * ROPE_DIM + PAIRS + pair, k2 * cos + k1 * sin)
        column = tl.arange(0, LATENT_DIM)
        tl.store(values + slot * LATENT_DIM + column, tl.load(latents + token * LATENT_DIM + column))


def rope_and_store_latent(
    rope_queries: torch.Tensor,
    rope_keys: torch.Tensor,
    latents: torch.Tensor,
    rope: LatentRope,
    positions: torch.Tensor,
    slots: torch.Tensor,
    cache: LayerCache,
    out: torch.Tensor,
) -> None:
    """Turn the queries and write the cache, as `latent.rope_and_store_latent` does."""
    num_tokens, num_heads, rope_dim = rope_queries.shape
    _rope_and_store_latent[(num_tokens, ceil_div(num_heads, HEADS_PER_PROGRAM))](
        rope_queries,
        rope_keys,
        latents,
        rope.cos_sin,
        positions,
        slots,
        cache.keys,
        cache.values,
        out,
        QUERY_STRIDE=rope_queries.stride(1),
        KEY_STRIDE=rope_keys.stride(0),
        OUT_STRIDE=out.stride(1),
        NUM_HEADS=num_heads,
        LATENT_DIM=latents.shape[1],
        ROPE_DIM=rope_dim,
        IS_INTERLEAVED=rope.is_interleaved,
        BLOCK_HEADS=HEADS_PER_PROGRAM,
        num_warps=2,
        **pdl_launch_args(),
    )


@triton.jit(do_not_specialize=["num_tokens"])
def _per_head_gemm(
    inputs: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    INPUT_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    WEIGHT_HEAD_STRIDE: tl.constexpr,
    WEIGHT_N_STRIDE: tl.constexpr,
    WEIGHT_K_STRIDE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute one tile of one head. The tile is the same for any batch, and so are a row's bits."""
    token = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    head = tl.program_id(2)
    row = token * tl.num_programs(2) + head
    columns = weight + head * WEIGHT_HEAD_STRIDE + n * WEIGHT_N_STRIDE
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    pdl_wait(USE_PDL)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        a = tl.load(inputs + row * INPUT_STRIDE + k[None, :], (token < num_tokens) & (k[None, :] < K), 0)
        b = tl.load(columns + k[:, None] * WEIGHT_K_STRIDE, (n < N) & (k[:, None] < K), 0)
        acc = tl.dot(a, b, acc)
    tl.store(out + row * OUT_STRIDE + n, acc, (token < num_tokens) & (n < N))


def per_head_gemm(inputs: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
    """Multiply each head by its own matrix, as `latent.per_head_gemm` does."""
    num_tokens, num_heads, in_features = inputs.shape
    out_features = out.shape[2]
    _per_head_gemm[(ceil_div(num_tokens, GEMM_TILE), ceil_div(out_features, GEMM_TILE), num_heads)](
        inputs,
        weight,
        out,
        num_tokens,
        INPUT_STRIDE=inputs.stride(1),
        OUT_STRIDE=out.stride(1),
        WEIGHT_HEAD_STRIDE=weight.stride(0),
        WEIGHT_N_STRIDE=weight.stride(1),
        WEIGHT_K_STRIDE=weight.stride(2),
        N=out_features,
        K=in_features,
        BLOCK_M=GEMM_TILE,
        BLOCK_N=GEMM_TILE,
        BLOCK_K=min(max(next_power_of_2(in_features), 16), 128),
        **pdl_launch_args(),
    )
