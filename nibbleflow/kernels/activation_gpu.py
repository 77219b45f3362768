"""The gated SiLU activation as one Triton kernel."""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.integers import ceil_div
from nibbleflow.kernels.launch_gpu import pdl_launch_args, pdl_wait

TILE_ROWS = 4
TILE_COLUMNS = 256


@triton.jit(do_not_specialize=["num_rows"])
def _silu_and_mul(
    gate_up: tl.tensor,
    relative_scales: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask = (row < num_rows) & (column < WIDTH)
    gate = tl.load(gate_up + row * 2 * WIDTH + column, mask, 0).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + column, mask, 0).to(tl.float32)
    if relative_scales is not None:
        if experts is not None:
            relative_scales += 2 * tl.load(experts + row, row < num_rows, 0)
        gate *= tl.load(relative_scales)
        up *= tl.load(relative_scales + 1)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, mask)


def silu_and_mul(
    gate_up: torch.Tensor, relative_scales: torch.Tensor | None, experts: torch.Tensor | None
) -> torch.Tensor:
    """Return silu(gate) * up. The arguments are those of `activation.silu_and_mul`."""
    num_rows = len(gate_up)
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(num_rows, width)
    grid = (ceil_div(num_rows, TILE_ROWS), ceil_div(width, TILE_COLUMNS))
    _silu_and_mul[grid](
        gate_up,
        relative_scales,
        experts,
        out,
        num_rows,
        WIDTH=width,
        BLOCK_M=TILE_ROWS,
        BLOCK_N=TILE_COLUMNS,
        **pdl_launch_args(),
    )
    return out
