"""Rounding to NVFP4 and back in one pass."""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.fp4.packing_gpu import BLOCKS_PER_PROGRAM, round_to_float
from nibbleflow.kernels.gemm.nvfp4_layout import BLOCK


@triton.jit(do_not_specialize=["blocks"])
def _round_inputs(
    inputs: tl.tensor, global_scale: tl.tensor, out: tl.tensor, blocks: int, BLOCKS: tl.constexpr
) -> None:
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    place = block * 16 + tl.arange(0, 16)[None, :]
    outer = tl.load(global_scale)
    values = tl.load(inputs + place, block < blocks, 0).to(tl.float32)
    largest = tl.max(tl.abs(values), axis=1, keep_dims=True)
    unit = round_to_float(tl.minimum(tl.div_rn(largest, 6 * outer), 448.0), 2.0**-6, 3) * outer
    size = round_to_float(tl.minimum(tl.div_rn(tl.abs(values), tl.where(unit > 0, unit, 1.0)), 6.0), 1.0, 1)
    rounded = tl.where(values < 0, -size, size) * unit
    tl.store(out + place, tl.where(values == values, rounded, values), block < blocks)  # NaN must stay


def round_inputs(inputs: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    out = inputs.new_empty(inputs.shape)
    blocks = inputs.numel() // BLOCK
    grid = (-(-blocks // BLOCKS_PER_PROGRAM),)
    _round_inputs[grid](inputs.contiguous(), global_scale, out, blocks, BLOCKS_PER_PROGRAM)
    return out
