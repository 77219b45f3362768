"""Draws tokens by the Gumbel-max rule, with noise that depends only on seed, position and token."""

import numpy as np
import torch
from numpy.typing import NDArray

from nibbleflow.kernels.upload import Ints

FAILED = -1  # in place of a token, when the logits are not finite
MIX_A, MIX_B = 0x7FEB352D, 0x846CA68B  # multipliers of a 32-bit hash with low bias
LOW_32 = 0xFFFFFFFF
UNITS = 2.0**34  # in the likeliest token's mass; a float64 adds 500,000 such masses without rounding


def noise_keys(seeds: NDArray[np.uint64], positions: Ints) -> NDArray[np.int32]:
    """Two 32-bit keys a row, by SplitMix64."""

    def scramble(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
        state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        return state ^ state >> np.uint64(31)

    return scramble(scramble(seeds) + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)).view(
        np.int32
    )


def _hash(value: torch.Tensor) -> torch.Tensor:
    value = (value ^ value >> 16) * MIX_A & LOW_32
    value = (value ^ value >> 15) * MIX_B & LOW_32
    return value ^ value >> 16


def gumbel_noise(keys: torch.Tensor, vocabulary: int) -> torch.Tensor:
    first, second = (keys.long() & LOW_32).view(-1, 2, 1).unbind(1)
    bits = _hash(_hash(torch.arange(vocabulary, device=keys.device) ^ first) + second & LOW_32)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp_(max=1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


def sample(logits: torch.Tensor, temperatures: torch.Tensor, keys: torch.Tensor, out: torch.Tensor) -> None:
    """Temperature 0 takes the first largest logit."""
    best, tokens = logits.max(dim=1)
    if len(rows := temperatures.nonzero()[:, 0]):
        noise = gumbel_noise(keys.view(-1, 2)[rows], logits.shape[1])
        tokens[rows] = (logits[rows] / temperatures[rows, None] + noise).argmax(dim=1)
    out.copy_(tokens.where(best.isfinite(), FAILED))


def _masses(shifted: torch.Tensor) -> torch.Tensor:
    """Whole numbers, whose sums do not depend on the order that torch picks for a batch."""
    return shifted.exp().mul_(UNITS).round_()


def log_softmax(logits: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(dim=1)


def exact_log_softmax(logits: torch.Tensor) -> torch.Tensor:
    shifted = logits - logits.amax(dim=1, keepdim=True)
    total = _masses(shifted).sum(dim=1, keepdim=True, dtype=torch.float64)
    return shifted.sub_((total / UNITS).log().float())


def truncate(
    logits: torch.Tensor,
    temperatures: torch.Tensor,
    top_k: torch.Tensor,
    top_p: torch.Tensor,
    min_p: torch.Tensor,
) -> torch.Tensor:
    """Removes the tokens that any of the three rules rejects, each applied to the whole distribution."""
    ordered, tokens = logits.sort(dim=1, descending=True, stable=True)
    masses = _masses((ordered - ordered[:, :1]).div_(temperatures[:, None]))
    sums = masses.cumsum(dim=1, dtype=torch.float64)
    wanted = (sums[:, -1] * top_p).where(top_p < 1, torch.inf)
    rejected = torch.arange(logits.shape[1], device=logits.device) >= top_k[:, None]
    rejected[:, 1:] |= sums[:, :-1] >= wanted[:, None]
    rejected |= masses < UNITS * min_p[:, None]  # NaN is sorted first and stays, so that sampling reports it
    return logits.masked_fill(torch.empty_like(rejected).scatter_(1, tokens, rejected), -torch.inf)


def penalize(logits: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor, penalties: torch.Tensor) -> None:
    """In place, for each use of a token by a row. A use's `penalties`: frequency, presence, repetition."""
    cells = rows * logits.shape[1] + tokens
    ordered = cells.sort().values
    uses = torch.searchsorted(ordered, cells, right=True) - torch.searchsorted(ordered, cells)
    frequency, presence, repetition = penalties.unbind(1)
    values = logits[rows, tokens] - uses * frequency - presence
    logits[rows, tokens] = (values * repetition).where(values < 0, values / repetition)
