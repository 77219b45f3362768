"""The NVFP4 scale search and packing as one Triton kernel."""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.fp4 import packing
from nibbleflow.kernels.gemm.nvfp4_layout import BLOCK
from nibbleflow.kernels.integers import ceil_div

BLOCKS_PER_PROGRAM = 64
FIRST_SEARCH_OFFSET = tl.constexpr(packing.FIRST_SEARCH_OFFSET)
LAST_SEARCH_OFFSET = tl.constexpr(packing.LAST_SEARCH_OFFSET)


@triton.jit
def round_to_float(value: tl.tensor, MIN_NORMAL: tl.constexpr, MANTISSA_BITS: tl.constexpr) -> tl.tensor:
    """Round to a float format with this smallest normal value and mantissa width, ties to even."""
    power = (value.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    magic = tl.maximum(power, MIN_NORMAL) * (1.5 * 2.0 ** (23 - MANTISSA_BITS))
    return value + magic - magic


@triton.jit
def _decode_e4m3(byte: tl.tensor) -> tl.tensor:
    return tl.where(byte < 8, byte * 2.0**-9, ((byte + (120 << 3)) << 20).to(tl.float32, bitcast=True))


@triton.jit(do_not_specialize=["num_blocks"])
def _pack(
    weight: tl.tensor,
    global_scale: tl.tensor,
    importance: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    num_blocks: int,
    matrix_stride: int,
    BLOCKS_PER_ROW: tl.constexpr,
    BLOCKS_PER_PROGRAM: tl.constexpr,
) -> None:
    matrix = tl.program_id(1).to(tl.int64)
    block = tl.program_id(0) * BLOCKS_PER_PROGRAM + tl.arange(0, BLOCKS_PER_PROGRAM)
    mask = block < num_blocks
    block_index = matrix * num_blocks + block
    column = tl.arange(0, 16)[None, :]
    values = tl.load(weight + matrix * matrix_stride + block[:, None] * 16 + column, mask[:, None], 0).to(
        tl.float32
    )
    magnitudes = tl.abs(values)
    tensor_scale = tl.load(global_scale + matrix)
    amax = tl.max(magnitudes, axis=1)
    # Divisions are IEEE-rounded, so that ties fall as they do in ModelOpt.
    scale = round_to_float(tl.clamp(tl.div_rn(amax, 6 * tensor_scale), 2.0**-9, 448.0), 2.0**-6, 3)
    scale = tl.where(amax > 0, scale, 1.0)
    normal_byte = (scale.to(tl.int32, bitcast=True) >> 20) - (120 << 3)
    byte = tl.where(scale < 2.0**-6, (scale * 512).to(tl.int32), normal_byte)
    if importance is not None:
        column_importance = tl.load(
            importance + (matrix * BLOCKS_PER_ROW + block % BLOCKS_PER_ROW)[:, None] * 16 + column
        )
        amax_byte = byte
        best_error = tl.full([BLOCKS_PER_PROGRAM], float("inf"), tl.float32)
        for offset in tl.static_range(FIRST_SEARCH_OFFSET, LAST_SEARCH_OFFSET + 1):
            trial_byte = tl.minimum(tl.maximum(amax_byte + offset, 1), 0x7E)
            trial_scale = (_decode_e4m3(trial_byte) * tensor_scale)[:, None]
            difference = (
                round_to_float(tl.minimum(magnitudes * (1 / trial_scale), 6.0), 1.0, 1) * trial_scale
                - magnitudes
            )
            error = tl.sum(difference * difference * column_importance, axis=1)
            byte = tl.where(error < best_error, trial_byte, byte)
            best_error = tl.minimum(error, best_error)
    rounded = round_to_float(
        tl.minimum(tl.div_rn(magnitudes, (_decode_e4m3(byte) * tensor_scale)[:, None]), 6.0), 1.0, 1
    )
    code = (
        tl.minimum(tl.minimum(rounded * 2, rounded + 2), rounded / 2 + 4).to(tl.int32)
        | (values < 0).to(tl.int32) << 3
    )
    words = tl.sum(tl.reshape(code << (column % 8 * 4), [BLOCKS_PER_PROGRAM, 2, 8]), axis=2)
    tl.store(codes + block_index[:, None] * 2 + tl.arange(0, 2)[None, :], words, mask[:, None])
    tl.store(scales + block_index, byte.to(tl.uint8), mask)


def pack(
    weight: torch.Tensor, global_scale: torch.Tensor, importance: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize `weight` and return its packed codes and block scales, as `packing.pack` does."""
    num_matrices, rows, columns = weight.shape
    codes = weight.new_empty(num_matrices, rows, columns // 8, dtype=torch.int32)
    scales = weight.new_empty(num_matrices, rows, columns // BLOCK, dtype=torch.uint8)
    num_blocks = rows * columns // BLOCK
    grid = (ceil_div(num_blocks, BLOCKS_PER_PROGRAM), num_matrices)
    if not weight[0].is_contiguous():  # the matrices may lie apart, as the gate halves of stacked experts do
        weight = weight.contiguous()
    _pack[grid](
        weight,
        global_scale,
        None if importance is None else importance.contiguous(),
        codes,
        scales,
        num_blocks,
        weight.stride(0),
        BLOCKS_PER_ROW=columns // BLOCK,
        BLOCKS_PER_PROGRAM=BLOCKS_PER_PROGRAM,
    )
    return codes.view(torch.uint8), scales.view(torch.float8_e4m3fn)
