"""The choice of NVFP4 kernel and tile sizes for a GEMM's shape. The constants were measured on Hopper."""

import math
from functools import cache, partial
from typing import Any, NamedTuple

from nibbleflow.kernels.gemm.nvfp4_layout import TILE_ROWS, Nvfp4Shape


class SkinnyConfig(NamedTuple):
    """A build of skinny_gemm.cu. Each field becomes the macro of its name in capitals."""

    warps: int
    unroll: int  # steps of 16 along K that are loaded ahead
    cluster: int  # thread blocks that split K
    octets: int  # groups of 8 tokens in a thread block


class GemvConfig(NamedTuple):
    """A build of gemv.cu. Each field becomes the macro of its name in capitals."""

    splits: int  # warps that take turns along K
    parts: int  # of 16 output columns, for each warp
    slices: int = 1  # thread blocks that divide K
    stages: int = 8  # that are loaded ahead
    stage_steps: int = 16  # of 16 along K
    late_scales: bool = True  # scales sums instead of weights, which is faster and rounds differently


class HummingTile(NamedTuple):
    """The tile sizes of a Humming GEMM, and its measured cost."""

    block_m: int
    block_n: int
    block_k: int
    num_stages: int
    microseconds: float  # for one wave of tiles, at K = 2,048


HUMMING_TILES = (
    HummingTile(32, 128, 128, 8, 10.5),
    HummingTile(64, 128, 128, 5, 11.8),
    HummingTile(96, 128, 128, 4, 14.6),
    HummingTile(128, 128, 128, 4, 15.3),
    HummingTile(128, 256, 64, 4, 28.5),
)
DenseKernel = GemvConfig | SkinnyConfig | HummingTile | None
DETERMINISTIC_BLOCK_K = 128
HUMMING_WARP_K = 64
DEQUANTIZED_WEIGHTS_PER_MICROSECOND = 1.4e6
MAX_EVICTED_WEIGHTS = 10e6  # dequantized ones stay in the L2 cache, until a later kernel must evict them
CUBLAS_READS_PER_MICROSECOND = 1.5e6
CUBLAS_MULTIPLY_ADDS_PER_MICROSECOND = 3.6e8


@cache
def choose_dense_kernel(num_tokens: int, shape: Nvfp4Shape, num_sms: int) -> DenseKernel:
    """Return the fastest kernel for a dense GEMM. None means to dequantize the weights and use cuBLAS."""
    num_tiles = math.ceil(shape.rows / TILE_ROWS)
    num_weights = shape.rows * shape.columns
    if num_tokens == 1:
        slices = next(
            (each for each in (4, 2) if each * num_tiles <= num_sms and shape.columns >= 1024 * each), 1
        )
        if slices > 1:  # two small blocks for each SM
            return GemvConfig(splits=8, parts=4, slices=2 * slices, stages=2, stage_steps=32)
        return GemvConfig(splits=8, parts=4, stages=4, stage_steps=32)
    if 4 * num_tiles <= num_sms and shape.columns >= 1024 and num_tokens <= 64:
        # There are too few tiles to fill the GPU, so a cluster splits K.
        if num_tokens <= 16:
            return SkinnyConfig(warps=8, unroll=8, cluster=4 if num_tokens <= 8 else 2, octets=1)
        return SkinnyConfig(warps=8, unroll=4, cluster=2, octets=2)
    if num_tokens <= 8:
        if num_tiles > num_sms:
            return SkinnyConfig(warps=8, unroll=4, cluster=1, octets=1)
        return SkinnyConfig(warps=16, unroll=4, cluster=1, octets=1)
    if num_tokens <= 16:
        return SkinnyConfig(warps=8, unroll=4, cluster=1, octets=2)

    humming_time = partial(_humming_microseconds, num_tokens, shape, num_sms)
    time_per_weight = max(1 / CUBLAS_READS_PER_MICROSECOND, num_tokens / CUBLAS_MULTIPLY_ADDS_PER_MICROSECOND)
    cublas_time = 4 + num_weights * time_per_weight
    evicted_weights = min(num_weights, MAX_EVICTED_WEIGHTS)
    dequantize_time = (num_weights + evicted_weights) / DEQUANTIZED_WEIGHTS_PER_MICROSECOND
    best_tile = min(HUMMING_TILES, key=humming_time)
    return best_tile if humming_time(best_tile) < dequantize_time + cublas_time else None


@cache
def choose_deterministic_kernel(num_tokens: int, shape: Nvfp4Shape, num_sms: int) -> DenseKernel:
    """Return the fastest Humming tile of one fixed `block_k`.

    Such tiles all split their sums alike, and so give a row the same bits in any batch. A single row
    takes a GEMV that splits them in that way too.
    """
    if num_tokens == 1:
        stages = 4 if shape.columns <= 32_768 else 2  # the row is in shared memory too
        return GemvConfig(
            splits=DETERMINISTIC_BLOCK_K // HUMMING_WARP_K,
            parts=1,
            stages=stages,
            stage_steps=64,
            late_scales=False,
        )
    candidates = (tile for tile in HUMMING_TILES if tile.block_k == DETERMINISTIC_BLOCK_K)
    return min(candidates, key=partial(_humming_microseconds, num_tokens, shape, num_sms))


def _humming_microseconds(num_tokens: int, shape: Nvfp4Shape, num_sms: int, tile: HummingTile) -> float:
    num_tiles = math.ceil(num_tokens / tile.block_m) * math.ceil(shape.rows / tile.block_n)
    waves = math.ceil(num_tiles / num_sms)
    return waves * tile.microseconds * shape.columns / 2048


def choose_expert_gemv(deterministic: bool) -> GemvConfig:
    """Return the GEMV for pairs that are not grouped by expert. One split gives the grouped bits."""
    if deterministic:
        return GemvConfig(splits=1, parts=1, stages=4, late_scales=False)
    return GemvConfig(splits=4, parts=2, stages=4)  # leaves the second GEMV room to fetch its weights too


def humming_tuning(tile: HummingTile) -> dict[str, Any]:
    """Return Humming's tuning configuration for a tile."""
    # Stream-K adds partial sums atomically in bf16, so equal inputs would give unequal logits.
    return {
        "mma_type": "wgmma",
        "block_shape": (tile.block_m, tile.block_n, tile.block_k),
        "warp_shape": (tile.block_m, 32, HUMMING_WARP_K),
        "num_stages": tile.num_stages,
        "num_ctas_per_sm": 1,
        "use_stream_k": False,
        "use_warp_spec": True,
        "use_tma": True,
        "use_pdl": True,
        "raster_group_m": 1,
    }
