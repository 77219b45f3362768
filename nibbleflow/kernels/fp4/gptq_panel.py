"""GPTQ's inner loop: rounds a panel of columns in turn, each making up for the errors of those before it."""

from typing import NamedTuple

import torch

from nibbleflow.kernels.fp4.packing import nearest_value

PANEL = 64  # columns between two large products


class Columns(NamedTuple):
    """Each is [matrices, columns, rows]. The last two are filled in."""

    wanted: torch.Tensor
    units: torch.Tensor
    rounded: torch.Tensor
    errors: torch.Tensor


def round_panel(targets: torch.Tensor, propagation: torch.Tensor, panel: Columns) -> None:
    """`targets` make up for earlier panels. Column j takes propagation[:, j, i] of column i's error."""
    wanted, units, rounded, errors = panel
    for place, target in enumerate(targets.split(1, dim=1)):
        one = slice(place, place + 1)
        target = target.baddbmm(propagation[:, one, :place], errors[:, :place])
        rounded[:, one] = value = nearest_value(target.div_(units[:, one])).mul_(units[:, one])
        errors[:, one] = wanted[:, one] - value
