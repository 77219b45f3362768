"""Scale search and packing in one pass over the weights."""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.fp4 import packing
from nibbleflow.kernels.gemm.nvfp4_layout import BLOCK

BLOCKS_PER_PROGRAM = 64
FIRST_STEP = tl.constexpr(packing.FIRST_STEP)
LAST_STEP = tl.constexpr(packing.LAST_STEP)


@triton.jit
def round_to_float(value: tl.tensor, SMALLEST_POWER: tl.constexpr, MANTISSA_BITS: tl.constexpr) -> tl.tensor:
    """To a small float format, ties to even."""
    power = (value.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    big = tl.maximum(power, SMALLEST_POWER) * (1.5 * 2.0 ** (23 - MANTISSA_BITS))
    return value + big - big


@triton.jit
def _scale_of(byte: tl.tensor) -> tl.tensor:
    return tl.where(byte < 8, byte * 2.0**-9, ((byte + (120 << 3)) << 20).to(tl.float32, bitcast=True))


@triton.jit(do_not_specialize=["blocks"])
def _pack(
    weight: tl.tensor,
    global_scale: tl.tensor,
    importance: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    blocks: int,
    ROW_BLOCKS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    matrix = tl.program_id(1).to(tl.int64)
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    inside = block < blocks
    place = matrix * blocks + block
    column = tl.arange(0, 16)[None, :]
    values = tl.load(weight + place[:, None] * 16 + column, inside[:, None], 0).to(tl.float32)
    sizes = tl.abs(values)
    outer = tl.load(global_scale + matrix)
    largest = tl.max(sizes, axis=1)
    # Divisions are IEEE's, or ties would fall otherwise than in ModelOpt.
    scale = round_to_float(tl.clamp(tl.div_rn(largest, 6 * outer), 2.0**-9, 448.0), 2.0**-6, 3)
    scale = tl.where(largest > 0, scale, 1.0)
    normal = (scale.to(tl.int32, bitcast=True) >> 20) - (120 << 3)
    byte = tl.where(scale < 2.0**-6, (scale * 512).to(tl.int32), normal)
    if importance is not None:
        counts = tl.load(importance + (matrix * ROW_BLOCKS + block % ROW_BLOCKS)[:, None] * 16 + column)
        centre = byte
        least = tl.full([BLOCKS], float("inf"), tl.float32)
        for step in tl.static_range(FIRST_STEP, LAST_STEP + 1):
            tried = tl.minimum(tl.maximum(centre + step, 1), 0x7E)
            unit = (_scale_of(tried) * outer)[:, None]
            missed = round_to_float(tl.minimum(sizes * (1 / unit), 6.0), 1.0, 1) * unit - sizes
            error = tl.sum(missed * missed * counts, axis=1)
            byte = tl.where(error < least, tried, byte)
            least = tl.minimum(error, least)
    size = round_to_float(tl.minimum(tl.div_rn(sizes, (_scale_of(byte) * outer)[:, None]), 6.0), 1.0, 1)
    code = (
        tl.minimum(tl.minimum(size * 2, size + 2), size / 2 + 4).to(tl.int32) | (values < 0).to(tl.int32) << 3
    )
    words = tl.sum(tl.reshape(code << (column % 8 * 4), [BLOCKS, 2, 8]), axis=2)
    tl.store(codes + place[:, None] * 2 + tl.arange(0, 2)[None, :], words, inside[:, None])
    tl.store(scales + place, byte.to(tl.uint8), inside)


def pack(
    weight: torch.Tensor, global_scale: torch.Tensor, importance: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    count, rows, columns = weight.shape
    codes = weight.new_empty(count, rows, columns // 8, dtype=torch.int32)
    scales = weight.new_empty(count, rows, columns // BLOCK, dtype=torch.uint8)
    blocks = rows * columns // BLOCK
    _pack[(-(-blocks // BLOCKS_PER_PROGRAM), count)](
        *(weight.contiguous(), global_scale, None if importance is None else importance.contiguous()),
        *(codes, scales, blocks, columns // BLOCK, BLOCKS_PER_PROGRAM),
    )
    return codes.view(torch.uint8), scales.view(torch.float8_e4m3fn)
