"""Fake quantization of activations to NVFP4 as one Triton kernel."""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.fp4.packing_gpu import BLOCKS_PER_PROGRAM, round_to_float
from nibbleflow.kernels.gemm.nvfp4_layout import BLOCK
from nibbleflow.kernels.integers import ceil_div


@triton.jit(do_not_specialize=["num_blocks"])
def _round_inputs(
    inputs: tl.tensor,
    global_scale: tl.tensor,
    out: tl.tensor,
    num_blocks: int,
    BLOCKS_PER_PROGRAM: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64) * BLOCKS_PER_PROGRAM + tl.arange(0, BLOCKS_PER_PROGRAM)[:, None]
    offset = block * 16 + tl.arange(0, 16)[None, :]
    tensor_scale = tl.load(global_scale)
    values = tl.load(inputs + offset, block < num_blocks, 0).to(tl.float32)
    amax = tl.max(tl.abs(values), axis=1, keep_dims=True)
    scale = round_to_float(tl.minimum(tl.div_rn(amax, 6 * tensor_scale), 448.0), 2.0**-6, 3) * tensor_scale
    magnitude = round_to_float(
        tl.minimum(tl.div_rn(tl.abs(values), tl.where(scale > 0, scale, 1.0)), 6.0), 1.0, 1
    )
    rounded = tl.where(values < 0, -magnitude, magnitude) * scale
    tl.store(out + offset, tl.where(values == values, rounded, values), block < num_blocks)  # NaN must stay


def round_inputs(inputs: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    """Quantize `inputs` to NVFP4 and dequantize them, as `input_rounding.round_inputs` does."""
    out = inputs.new_empty(inputs.shape)
    num_blocks = inputs.numel() // BLOCK
    grid = (ceil_div(num_blocks, BLOCKS_PER_PROGRAM),)
    _round_inputs[grid](
        inputs.contiguous(), global_scale, out, num_blocks, BLOCKS_PER_PROGRAM=BLOCKS_PER_PROGRAM
    )
    return out
