"""GPTQ: rounding with error propagation, for a batch of weights [matrices, rows, columns]."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from nibbleflow.errors import NibbleflowError
from nibbleflow.kernels.fp4.gptq_panel import PANEL, PanelColumns
from nibbleflow.kernels.gemm.nvfp4_layout import BLOCK

# For up to FEW_TOKENS. These say little about the directions that they rarely take, so the damping is far
# above GPTQ's usual 0.01.
FEW_TOKENS = 16_000
DAMPING = 0.5
REFIT_DAMPING = 2.0
REFIT_STEP = 0.7


class Regularization(NamedTuple):
    """How little a Hessian is trusted."""

    damping: float
    refit_damping: float
    refit_step: float  # the fraction of the least-squares update that is applied; all of it would fit noise


def regularization_for(num_tokens: float) -> Regularization:
    """Relax the regularization as the Hessian's noise falls, which is with the root of the tokens."""
    noise = (FEW_TOKENS / max(num_tokens, FEW_TOKENS)) ** 0.5
    return Regularization(DAMPING * noise, REFIT_DAMPING * noise, 1 - (1 - REFIT_STEP) * noise**0.5)


def refit(
    weight: torch.Tensor,
    hessian: torch.Tensor,
    error_correlation: torch.Tensor,
    regularization: Regularization,
) -> torch.Tensor:
    """Move the weights towards the least-squares correction of the error that earlier layers left."""
    update = torch.cholesky_solve(error_correlation, _cholesky(hessian, regularization.refit_damping)).mT
    return weight + regularization.refit_step * update


def round_with_error_propagation(
    weight: torch.Tensor,
    hessian: torch.Tensor,
    scales: torch.Tensor,
    round_panel: Callable[..., None],
    regularization: Regularization,
) -> torch.Tensor:
    """Round the weights to the grid of `scales` [matrices, rows, blocks], and return them dequantized.

    Columns are taken in act-order: those with the largest Hessian diagonal go first.
    """
    num_matrices, _, num_columns = weight.shape
    act_order = hessian.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
    batch = torch.arange(num_matrices, device=weight.device)[:, None]
    # Factoring in reverse order and flipping gives an upper triangular R with hessian = R Rᵀ.
    reverse = act_order.flip(1)
    reversed_hessian = hessian[batch[..., None], reverse[..., None], reverse[:, None]]
    upper = _cholesky(reversed_hessian, regularization.damping).flip(1, 2)
    del reversed_hessian
    # Column j takes R[i, j] / R[j, j] of column i's error.
    propagation = (upper / upper.diagonal(dim1=1, dim2=2)[:, None]).mT.contiguous()
    # These four are [matrices, columns, rows], in act-order.
    unrounded = weight.mT[batch, act_order].contiguous()
    column_scales = scales.mT[batch, act_order // BLOCK].contiguous()
    rounded = torch.empty_like(unrounded)
    errors = torch.empty_like(unrounded)
    for start in range(0, num_columns, PANEL):
        panel = slice(start, start + PANEL)
        targets = unrounded[:, panel].baddbmm(propagation[:, panel, :start], errors[:, :start])
        columns = PanelColumns(
            unrounded[:, panel], column_scales[:, panel], rounded[:, panel], errors[:, panel]
        )
        round_panel(targets, propagation[:, panel, panel], columns)
    return rounded[batch, act_order.argsort(dim=1)].mT


def _cholesky(hessian: torch.Tensor, damping: float) -> torch.Tensor:
    """Return the lower Cholesky factor of the damped Hessian."""
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    # The mean keeps the factorization stable, but a few huge inputs would let it drown all the others.
    typical = diagonal.median(dim=1).values.maximum(diagonal.mean(dim=1) / 100)
    shift = (damping * typical).where(typical > 0, 1)[:, None] + diagonal * 1e-3
    lower, failed = torch.linalg.cholesky_ex(hessian + shift.diag_embed())
    if failed.any():
        raise NibbleflowError("The calibration text gave activations that are not finite, or far too uneven.")
    return lower
