"""Which kernel, with which tile sizes, multiplies a given shape. The constants were measured on Hopper."""

import math
from functools import cache, partial
from typing import Any, NamedTuple

from nibbleflow.kernels.gemm.nvfp4_layout import TILE_ROWS, Nvfp4Shape


class Skinny(NamedTuple):
    warps: int
    unroll: int
    cluster: int
    octets: int


class HummingTile(NamedTuple):
    tokens: int
    columns: int
    depth: int
    stages: int
    microseconds: float  # for one wave of tiles, 2,048 deep


HUMMING_TILES = (
    HummingTile(32, 128, 128, 6, 10.5),
    HummingTile(64, 128, 128, 5, 11.8),
    HummingTile(96, 128, 128, 4, 14.6),
    HummingTile(128, 128, 128, 4, 15.3),
    HummingTile(128, 256, 64, 4, 28.5),
)
FIXED_ORDER_DEPTH = 128
WIDENED_PER_MICROSECOND = 1.4e6
CUBLAS_READS_PER_MICROSECOND = 1.5e6
CUBLAS_PRODUCTS_PER_MICROSECOND = 3.6e8


@cache
def dense_kernel(tokens: int, shape: Nvfp4Shape, sms: int) -> Skinny | HummingTile | None:
    """None is to widen the weights for cuBLAS."""
    tiles = math.ceil(shape.rows / TILE_ROWS)
    weights = shape.rows * shape.columns
    if 4 * tiles <= sms and shape.columns >= 1024 and tokens <= 64:  # too few tiles, so the depth is split
        return Skinny(8, 8, 4 if tokens <= 8 else 2, 1) if tokens <= 16 else Skinny(8, 4, 2, 2)
    if tokens <= 8:
        return Skinny(8, 4, 1, 1) if tiles > sms else Skinny(16, 8 if tokens == 1 else 4, 1, 1)
    if tokens <= 16:
        return Skinny(8, 4, 1, 2)

    cost = partial(_cost, tokens, shape, sms)
    cublas = 4 + weights * max(1 / CUBLAS_READS_PER_MICROSECOND, tokens / CUBLAS_PRODUCTS_PER_MICROSECOND)
    best = min(HUMMING_TILES, key=cost)
    return best if cost(best) < weights / WIDENED_PER_MICROSECOND + cublas else None


@cache
def fixed_order_kernel(tokens: int, shape: Nvfp4Shape, sms: int) -> Skinny | HummingTile | None:
    """Tiles of one depth split their sums alike, and so give a row the same bits."""
    alike = (tile for tile in HUMMING_TILES if tile.depth == FIXED_ORDER_DEPTH)
    return min(alike, key=partial(_cost, tokens, shape, sms))


def _cost(tokens: int, shape: Nvfp4Shape, sms: int, tile: HummingTile) -> float:
    waves = math.ceil(math.ceil(tokens / tile.tokens) * math.ceil(shape.rows / tile.columns) / sms)
    return waves * tile.microseconds * shape.columns / 2048


def skinny_for_experts(pairs: int, shape: Nvfp4Shape, sms: int) -> Skinny:
    warps = 4 if pairs * shape.rows // TILE_ROWS > 8 * sms else 8
    return Skinny(warps, 4 if shape.columns >= 1024 else 2, 1, 1)


def humming_tuning(tile: HummingTile) -> dict[str, Any]:
    # Stream-K adds partial sums atomically in bf16, so equal inputs would give unequal logits.
    return {
        "mma_type": "wgmma",
        "block_shape": (tile.tokens, tile.columns, tile.depth),
        "warp_shape": (tile.tokens, 32, 64),
        "num_stages": tile.stages,
        "num_ctas_per_sm": 1,
        "use_stream_k": False,
        "use_warp_spec": True,
        "use_tma": True,
        "use_pdl": True,
        "raster_group_m": 1,
    }
