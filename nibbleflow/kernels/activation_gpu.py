"""The gated activation in one pass."""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.launch_gpu import await_inputs, overlapped

TILE_ROWS = 4
TILE_COLUMNS = 256


@triton.jit(do_not_specialize=["rows"])
def _silu_and_mul(
    gate_up: tl.tensor,
    relative_scales: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    gate = tl.load(gate_up + row * 2 * WIDTH + column, inside, 0).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + column, inside, 0).to(tl.float32)
    if relative_scales is not None:
        if experts is not None:
            relative_scales += 2 * tl.load(experts + row, row < rows, 0)
        gate *= tl.load(relative_scales)
        up *= tl.load(relative_scales + 1)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, inside)


def silu_and_mul(
    gate_up: torch.Tensor, relative_scales: torch.Tensor | None, experts: torch.Tensor | None
) -> torch.Tensor:
    rows = len(gate_up)
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    grid = (-(-rows // TILE_ROWS), -(-width // TILE_COLUMNS))
    _silu_and_mul[grid](
        gate_up, relative_scales, experts, out, rows, width, TILE_ROWS, TILE_COLUMNS, **overlapped()
    )
    return out
