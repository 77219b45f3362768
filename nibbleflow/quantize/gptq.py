"""Rounding with error compensation (GPTQ), for a batch of matrices [matrices, rows, columns]."""

import torch

from nibbleflow.errors import NibbleflowError
from nibbleflow.kernels.nvfp4_layout import BLOCK
from nibbleflow.kernels.packing import nearest_value

# Far above GPTQ's usual 0.01: a few thousand tokens say little about the directions that they rarely take.
DAMPING, REFIT_DAMPING, REFIT_SHARE = 0.5, 2.0, 0.7
PANEL = 64  # columns between two large products


def refit(weight: torch.Tensor, gram: torch.Tensor, pull: torch.Tensor) -> torch.Tensor:
    """Moves the weights to make up for what earlier layers lost. The whole move would fit noise."""
    return weight + REFIT_SHARE * torch.cholesky_solve(pull, _cholesky(gram, REFIT_DAMPING)).mT


def round_with_feedback(weight: torch.Tensor, gram: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Weights on the grid of `scales` [matrices, rows, blocks]. Columns with larger inputs go first."""
    count, _, columns = weight.shape
    order = gram.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
    batch, backwards = torch.arange(count, device=weight.device)[:, None], order.flip(1)
    # With gram = R Rᵀ for an upper triangular R, column j takes R[i, j] / R[j, j] of column i's error.
    upper = _cholesky(gram[batch[..., None], backwards[..., None], backwards[:, None]], DAMPING).flip(1, 2)
    feedback = (upper / upper.diagonal(dim1=1, dim2=2)[:, None]).mT.contiguous()
    wanted, units = weight.mT[batch, order], scales.mT[batch, order // BLOCK]
    rounded, errors = torch.empty_like(wanted), torch.empty_like(wanted)
    for start in range(0, columns, PANEL):
        panel = slice(start, start + PANEL)
        targets = wanted[:, panel].baddbmm(feedback[:, panel, :start], errors[:, :start])
        for place, target in enumerate(targets.split(1, dim=1), start):
            one, earlier = slice(place, place + 1), slice(start, place)
            target = target.baddbmm(feedback[:, one, earlier], errors[:, earlier])
            rounded[:, one] = value = nearest_value(target.div_(units[:, one])).mul_(units[:, one])
            errors[:, one] = wanted[:, one] - value
    return rounded[batch, order.argsort(dim=1)].mT


def _cholesky(gram: torch.Tensor, damping: float) -> torch.Tensor:
    diagonal = gram.diagonal(dim1=1, dim2=2)
    # The mean keeps the factorization stable, but a few huge inputs would let it drown all the others.
    typical = diagonal.median(dim=1).values.maximum(diagonal.mean(dim=1) / 100)
    shift = (damping * typical).where(typical > 0, 1)[:, None] + diagonal * 1e-3
    lower, failed = torch.linalg.cholesky_ex(gram + shift.diag_embed())
    if failed.any():
        raise NibbleflowError("The calibration text gave activations that are not finite, or far too uneven.")
    return lower
