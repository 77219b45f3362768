"""A whole panel of GPTQ in one launch, with its rows held in registers."""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.fp4.gptq_panel import PANEL, Columns
from nibbleflow.kernels.fp4.packing_gpu import round_to_float

ROWS_PER_PROGRAM = 32


@triton.jit(do_not_specialize=["width", "rows", "columns"])
def _round_panel(
    targets: tl.tensor,
    propagation: tl.tensor,
    wanted: tl.tensor,
    units: tl.tensor,
    rounded: tl.tensor,
    errors: tl.tensor,
    width: int,
    rows: int,
    columns: int,
    PANEL: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    matrix = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, PANEL)
    inside = row < rows
    cells = (matrix * width + column[:, None]) * rows + row[None, :]
    tile = tl.load(targets + cells, (column < width)[:, None] & inside[None, :], 0)
    for now in range(width):
        place = (matrix * columns + now) * rows + row
        unit = tl.load(units + place, inside, 1)
        target = tl.sum(tl.where(column[:, None] == now, tile, 0), axis=0) / unit
        size = round_to_float(tl.minimum(tl.abs(target), 6.0), 1.0, 1) * unit
        value = tl.where(target < 0, -size, size)
        error = tl.load(wanted + place, inside, 0) - value
        tl.store(rounded + place, value, inside)
        tl.store(errors + place, error, inside)
        shares = tl.load(propagation + (matrix * columns + column) * columns + now, column < width, 0)
        tile += shares[:, None] * error[None, :]


def round_panel(targets: torch.Tensor, propagation: torch.Tensor, panel: Columns) -> None:
    """`propagation` and `panel` are slices of contiguous tensors."""
    (count, width, rows) = targets.shape
    columns = propagation.stride(1)
    _round_panel[(-(-rows // ROWS_PER_PROGRAM), count)](
        targets.contiguous(), propagation, *panel, width, rows, columns, PANEL, ROWS_PER_PROGRAM, num_warps=1
    )
