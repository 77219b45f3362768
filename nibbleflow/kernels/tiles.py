"""Which kernel, with which tile sizes, multiplies a given shape."""

import math
from typing import Any, NamedTuple

DIRECT_PAIRS = 32  # so few pairs rarely share an expert, and sorting them would cost more than it saves
EXPERT_BLOCKS = (8, 16, 24, 32, 48, 64, 80, 96, 112, 128)
SKINNY_ROWS = 32
DENSE_TILES = ((16, 128), (32, 128), (64, 128), (96, 128), (128, 128), (128, 256), (160, 256), (176, 256))


class Skinny(NamedTuple):
    warps: int
    unroll: int
    cluster: int
    octets: int


def expert_block(pairs: int, experts: int) -> int:
    """Rows in a block: the size that pads least, if each expert's load scatters as by chance."""
    if pairs <= DIRECT_PAIRS:
        return 1
    load = pairs / experts
    load += 1.5 * math.sqrt(load)
    # Dequantizing a block's weights costs as much as about 32 more rows.
    return min(EXPERT_BLOCKS, key=lambda size: math.ceil(load / size) * (size + 32))


def skinny_schedule(blocks: int, block_size: int, columns: int, depth: int, sms: int) -> Skinny:
    tiles, octets = blocks * -(-columns // 64), -(-block_size // 8)
    if tiles >= 4 * sms or depth < 1024:
        return Skinny(4, 4, 1, octets)
    return Skinny(8, 4, 4 if 4 * tiles <= sms else 1, octets)


def dense_tile(rows: int, columns: int, sms: int) -> tuple[int, int]:
    def cost(tile: tuple[int, int]) -> float:
        waves = math.ceil(math.ceil(rows / tile[0]) * math.ceil(columns / tile[1]) / sms)
        return waves * (tile[0] + 32) * (tile[1] + 64)

    return min(DENSE_TILES, key=cost)


def humming_dense(tile: tuple[int, int]) -> dict[str, Any]:
    rows, columns = tile
    return _humming(rows, columns) | {"num_ctas_per_sm": 2 if columns == 128 else 1}


def humming_experts(block: int, columns: int) -> dict[str, Any]:
    wide = block <= 64 and columns % 512 == 0
    gathered = {"use_tma_a": False, "use_tma_c": False}  # rows are picked by index, which TMA cannot do
    extra = gathered | {"smem_reuse_mode": "none", "producer_stage_unroll": 1, "wgmma_split_issue_wait": True}
    return _humming(block, 512 if wide else 256) | extra | {"num_ctas_per_sm": 1}


def _humming(rows: int, columns: int) -> dict[str, Any]:
    # Stream-K adds partial sums atomically in bf16, so equal inputs would give unequal logits.
    return {
        "mma_type": "wgmma",
        "block_shape": (rows, columns, 64),
        "warp_shape": (rows, 32, 64),
        "num_stages": 4,
        "use_stream_k": False,
        "use_warp_spec": True,
        "use_tma": True,
        "use_pdl": True,
        "raster_group_m": 1,
    }
