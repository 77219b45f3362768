"""Converts a checkpoint's NVFP4 weights to the layout that the kernels for Hopper read, in one pass.

A dense matrix gets Humming's layout. There a word holds one lane's four pairs of codes as nibbles, or the
scales of four rows. Experts' words are then spread, so that nvfp4.cuh decodes them in fewer steps:

- Three pairs of codes lie as in bf16, shifted by 0, 3 and 6 bits. The fourth takes the bits that are left.
- Both pairs of scales lie as in bf16, rotated by 0 and 8 bits. They have five bits of exponent, so that none
  is subnormal. None is 0 either, so the codes under a scale of 0 become 0 instead.
"""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.gemm.nvfp4_layout import BLOCK, TILE_ROWS, Nvfp4Shape
from nibbleflow.kernels.integers import ceil_div

PROGRAM_STEPS = 16  # a step is the 16 columns under one scale
PROGRAM_SCALE_WORDS = 64


@triton.jit
def _as_pair(word: tl.tensor, byte: tl.tensor) -> tl.tensor:
    """Return the two codes in a byte of a word, 16 bits apart."""
    codes = (word >> 8 * byte).to(tl.uint32)
    return codes & 0x0F | (codes & 0xF0) << 12


@triton.jit
def _as_bf16(pair: tl.tensor) -> tl.tensor:
    return (pair & 0x00080008) << 12 | (pair & 0x00070007) << 6


@triton.jit
def _repack_codes(
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
    OUT_STEPS: tl.constexpr,
    BLOCK_STEPS: tl.constexpr,
    SPREADS: tl.constexpr,
) -> None:
    """Write some steps of one tile of 64 rows. `codes` has an int64 for each row and step."""
    tile = tl.program_id(0)
    step = tl.program_id(1) * BLOCK_STEPS + tl.arange(0, BLOCK_STEPS)[:, None]
    expert = tl.program_id(2).to(tl.int64)
    word = tl.arange(0, 128)[None, :]
    lane = word // 4
    row = tile * 64 + word % 4 * 16 + lane // 4
    upper_index = (expert * ROWS + row) * STEPS + step
    lower_index = upper_index + 8 * STEPS
    has_upper = (row < ROWS) & (step < STEPS)
    has_lower = (row + 8 < ROWS) & (step < STEPS)
    upper = tl.load(codes + upper_index, has_upper, 0)
    lower = tl.load(codes + lower_index, has_lower, 0)
    if SPREADS:
        upper = tl.where(tl.load(scales + upper_index, has_upper, 0) == 0, 0, upper)
        lower = tl.where(tl.load(scales + lower_index, has_lower, 0) == 0, 0, lower)
    first = _as_pair(upper, lane % 4)
    second = _as_pair(lower, lane % 4)
    third = _as_pair(upper, 4 + lane % 4)
    fourth = _as_pair(lower, 4 + lane % 4)
    if SPREADS:
        packed = _as_bf16(first) | _as_bf16(second) >> 3 | _as_bf16(third) >> 6
        packed |= (fourth & 0x00030003) << 13 | (fourth & 0x000C000C) << 8
    else:
        packed = first | third << 4 | second << 8 | fourth << 12
    target = out + ((expert * OUT_STEPS + step) * tl.num_programs(0) + tile) * 128 + word
    tl.store(target, packed.to(tl.int32, bitcast=True), step < OUT_STEPS)


@triton.jit
def _widen_exponent(scale: tl.tensor) -> tl.tensor:
    """Convert E4M3 scales to E5M3 with a bias of 22. The bytes 0 and 255 stay as they are."""
    subnormal = (scale.to(tl.float32) * 2.0**110).to(tl.uint32, bitcast=True) >> 20 & 0xFF
    return tl.where(scale < 8, subnormal, tl.minimum(scale + 120, 255))


@triton.jit
def _repack_scales(
    scales: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK_STEPS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
    OUT_STEPS: tl.constexpr,
    SPREADS: tl.constexpr,
) -> None:
    """Write some steps of some words. Within a tile, the rows that are 8 apart lie together."""
    word = tl.program_id(0) * BLOCK_WORDS + tl.arange(0, BLOCK_WORDS)[None, :]
    step = tl.program_id(1) * BLOCK_STEPS + tl.arange(0, BLOCK_STEPS)[:, None]
    expert = tl.program_id(2).to(tl.int64)
    packed = tl.zeros([BLOCK_STEPS, BLOCK_WORDS], tl.uint32)
    for byte in tl.static_range(4):
        row = word // 16 * 64 + word % 2 * 32 + byte * 8 + word % 16 // 2
        scale = tl.load(scales + (expert * ROWS + row) * STEPS + step, (row < ROWS) & (step < STEPS), 0)
        if SPREADS:
            packed |= _widen_exponent(scale.to(tl.uint32)) << byte % 2 * 16 + byte // 2 * 8
        else:
            packed |= scale.to(tl.uint32) << byte * 8
    if SPREADS:
        packed = packed << 4 | packed >> 28
    target = out + (expert * OUT_STEPS + step) * (tl.num_programs(0) * BLOCK_WORDS) + word
    tl.store(target, packed.to(tl.int32, bitcast=True), step < OUT_STEPS)


def repack(shape: Nvfp4Shape, codes: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Convert a checkpoint's contiguous codes and scales. Both lead with a dimension for experts."""
    num_matrices, code_steps, _ = shape.codes
    _, scale_steps, scale_rows = shape.scales
    new_codes = codes.new_empty(shape.codes, dtype=torch.int32)
    new_scales = scales.new_empty(shape.scales)
    scale_bytes = scales.view(torch.uint8)
    constants = {
        "ROWS": shape.rows,
        "STEPS": shape.columns // BLOCK,
        "BLOCK_STEPS": PROGRAM_STEPS,
        "SPREADS": shape.experts > 0,
    }
    code_grid = (ceil_div(shape.rows, TILE_ROWS), ceil_div(code_steps, PROGRAM_STEPS), num_matrices)
    _repack_codes[code_grid](
        codes.view(torch.int64), scale_bytes, new_codes, OUT_STEPS=code_steps, num_warps=8, **constants
    )
    scale_grid = (scale_rows // (4 * PROGRAM_SCALE_WORDS), ceil_div(scale_steps, PROGRAM_STEPS), num_matrices)
    _repack_scales[scale_grid](
        scale_bytes,
        new_scales.view(torch.int32),
        OUT_STEPS=scale_steps,
        BLOCK_WORDS=PROGRAM_SCALE_WORDS,
        **constants,
    )
    return new_codes, new_scales
