"""Rounding with error compensation (GPTQ), for a batch of matrices [matrices, rows, columns]."""

from collections.abc import Callable

import torch

from nibbleflow.errors import NibbleflowError
from nibbleflow.kernels.fp4.gptq_panel import PANEL, Columns
from nibbleflow.kernels.gemm.nvfp4_layout import BLOCK

# Far above GPTQ's usual 0.01: a few thousand tokens say little about the directions that they rarely take.
DAMPING = 0.5
REFIT_DAMPING = 2.0
REFIT_SHARE = 0.7


def refit(weight: torch.Tensor, hessian: torch.Tensor, pull: torch.Tensor) -> torch.Tensor:
    """Moves the weights to make up for what earlier layers lost. The whole move would fit noise."""
    return weight + REFIT_SHARE * torch.cholesky_solve(pull, _cholesky(hessian, REFIT_DAMPING)).mT


def round_with_error_propagation(
    weight: torch.Tensor, hessian: torch.Tensor, scales: torch.Tensor, round_panel: Callable[..., None]
) -> torch.Tensor:
    """Weights on the grid of `scales` [matrices, rows, blocks]. Columns with larger inputs go first."""
    count, _, columns = weight.shape
    order = hessian.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
    batch = torch.arange(count, device=weight.device)[:, None]
    backwards = order.flip(1)
    # With hessian = R Rᵀ for an upper triangular R, column j takes R[i, j] / R[j, j] of column i's error.
    upper = _cholesky(hessian[batch[..., None], backwards[..., None], backwards[:, None]], DAMPING).flip(1, 2)
    propagation = (upper / upper.diagonal(dim1=1, dim2=2)[:, None]).mT.contiguous()
    wanted = weight.mT[batch, order].contiguous()
    units = scales.mT[batch, order // BLOCK].contiguous()
    every = Columns(wanted, units, torch.empty_like(wanted), torch.empty_like(wanted))
    for start in range(0, columns, PANEL):
        panel = slice(start, start + PANEL)
        targets = wanted[:, panel].baddbmm(propagation[:, panel, :start], every.errors[:, :start])
        round_panel(targets, propagation[:, panel, panel], Columns(*(part[:, panel] for part in every)))
    return every.rounded[batch, order.argsort(dim=1)].mT


def _cholesky(hessian: torch.Tensor, damping: float) -> torch.Tensor:
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    # The mean keeps the factorization stable, but a few huge inputs would let it drown all the others.
    typical = diagonal.median(dim=1).values.maximum(diagonal.mean(dim=1) / 100)
    shift = (damping * typical).where(typical > 0, 1)[:, None] + diagonal * 1e-3
    lower, failed = torch.linalg.cholesky_ex(hessian + shift.diag_embed())
    if failed.any():
        raise NibbleflowError("The calibration text gave activations that are not finite, or far too uneven.")
    return lower
