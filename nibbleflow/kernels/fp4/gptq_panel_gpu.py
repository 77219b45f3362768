"""GPTQ's inner loop as one Triton kernel, which holds its rows of the panel in registers."""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.fp4.gptq_panel import PANEL, PanelColumns
from nibbleflow.kernels.fp4.packing_gpu import round_to_float
from nibbleflow.kernels.integers import ceil_div

ROWS_PER_PROGRAM = 32


@triton.jit(do_not_specialize=["panel_width", "num_rows", "num_columns"])
def _round_panel(
    targets: tl.tensor,
    propagation: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    rounded: tl.tensor,
    errors: tl.tensor,
    panel_width: int,
    num_rows: int,
    num_columns: int,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    matrix = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.arange(0, BLOCK_COLUMNS)
    row_mask = row < num_rows
    tile_offsets = (matrix * panel_width + column[:, None]) * num_rows + row[None, :]
    tile = tl.load(targets + tile_offsets, (column < panel_width)[:, None] & row_mask[None, :], 0)
    for current in range(panel_width):
        offset = (matrix * num_columns + current) * num_rows + row
        scale = tl.load(scales + offset, row_mask, 1)
        target = tl.sum(tl.where(column[:, None] == current, tile, 0), axis=0) / scale
        magnitude = round_to_float(tl.minimum(tl.abs(target), 6.0), 1.0, 1) * scale
        value = tl.where(target < 0, -magnitude, magnitude)
        error = tl.load(weights + offset, row_mask, 0) - value
        tl.store(rounded + offset, value, row_mask)
        tl.store(errors + offset, error, row_mask)
        coefficients = tl.load(
            propagation + (matrix * num_columns + column) * num_columns + current, column < panel_width, 0
        )
        tile += coefficients[:, None] * error[None, :]


def round_panel(targets: torch.Tensor, propagation: torch.Tensor, panel: PanelColumns) -> None:
    """Round a panel as `gptq_panel.round_panel` does.

    `propagation` and the tensors of `panel` must be slices of contiguous tensors.
    """
    num_matrices, panel_width, num_rows = targets.shape
    num_columns = propagation.stride(1)
    grid = (ceil_div(num_rows, ROWS_PER_PROGRAM), num_matrices)
    _round_panel[grid](
        targets.contiguous(),
        propagation,
        panel.weights,
        panel.scales,
        panel.rounded,
        panel.errors,
        panel_width,
        num_rows,
        num_columns,
        BLOCK_COLUMNS=PANEL,
        BLOCK_ROWS=ROWS_PER_PROGRAM,
        num_warps=1,
    )
