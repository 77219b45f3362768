"""GPTQ's inner loop, which rounds a panel of columns one by one and propagates each one's error."""

from typing import NamedTuple

import torch

from nibbleflow.kernels.fp4.packing import round_to_e2m1

PANEL = 64  # columns between two large GEMMs; GPTQ calls this its block size


class PanelColumns(NamedTuple):
    """Columns of weight matrices in the order of rounding. Each tensor is [matrices, columns, rows]."""

    weights: torch.Tensor  # before error propagation
    scales: torch.Tensor  # block scale times global scale
    rounded: torch.Tensor  # output
    errors: torch.Tensor  # output: weights - rounded


def round_panel(targets: torch.Tensor, propagation: torch.Tensor, panel: PanelColumns) -> None:
    """Round the panel's columns in order, filling in `panel.rounded` and `panel.errors`.

    `targets` are the weights with the errors of earlier panels already added. Column j takes
    propagation[:, j, i] of column i's error.
    """
    weights, scales, rounded, errors = panel
    for index, target in enumerate(targets.split(1, dim=1)):
        column = slice(index, index + 1)
        target = target.baddbmm(propagation[:, column, :index], errors[:, :index])
        value = round_to_e2m1(target.div_(scales[:, column])).mul_(scales[:, column])
        rounded[:, column] = value
        errors[:, column] = weights[:, column] - value
