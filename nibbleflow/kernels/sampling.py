"""Sampling by the Gumbel-max trick, with noise that depends only on seed, position and token."""

import numpy as np
import torch
from numpy.typing import NDArray

from nibbleflow.kernels.upload import IntArray

FAILED = -1  # in place of a token, when the logits are not finite
HASH_MULTIPLIER_A = 0x7FEB352D  # these two make a 32-bit hash with low bias
HASH_MULTIPLIER_B = 0x846CA68B
LOW_32_BITS = 0xFFFFFFFF
# The likeliest token's weight in fixed point. A float64 adds 500,000 such weights without rounding.
FIXED_POINT_ONE = 2.0**34


def noise_keys(seeds: NDArray[np.uint64], positions: IntArray) -> NDArray[np.int32]:
    """Derive two 32-bit keys for each row by SplitMix64, and return them as [2 * rows]."""

    def scramble(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
        state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        return state ^ state >> np.uint64(31)

    state = scramble(seeds) + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return scramble(state).view(np.int32)


def _hash(value: torch.Tensor) -> torch.Tensor:
    value = (value ^ value >> 16) * HASH_MULTIPLIER_A & LOW_32_BITS
    value = (value ^ value >> 15) * HASH_MULTIPLIER_B & LOW_32_BITS
    return value ^ value >> 16


def gumbel_noise(keys: torch.Tensor, vocab_size: int) -> torch.Tensor:
    """Return standard Gumbel noise [rows, vocab_size] from each row's two `keys`."""
    key_a, key_b = (keys.long() & LOW_32_BITS).view(-1, 2, 1).unbind(1)
    tokens = torch.arange(vocab_size, device=keys.device)
    bits = _hash(_hash(tokens ^ key_a) + key_b & LOW_32_BITS)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp_(max=1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


def sample(logits: torch.Tensor, temperatures: torch.Tensor, keys: torch.Tensor, out: torch.Tensor) -> None:
    """Sample a token for each row of `logits` into `out`. Temperature 0 takes the first largest logit."""
    max_logits, tokens = logits.max(dim=1)
    rows = temperatures.nonzero()[:, 0]
    if len(rows):
        noise = gumbel_noise(keys.view(-1, 2)[rows], logits.shape[1])
        tokens[rows] = (logits[rows] / temperatures[rows, None] + noise).argmax(dim=1)
    out.copy_(tokens.where(max_logits.isfinite(), FAILED))


def _fixed_point_exp(shifted: torch.Tensor) -> torch.Tensor:
    """Return exp(shifted) in fixed point, whose sums do not depend on the order in which torch adds."""
    return shifted.exp().mul_(FIXED_POINT_ONE).round_()


def log_normalizers(logits: torch.Tensor, rows: torch.Tensor, temperatures: torch.Tensor) -> torch.Tensor:
    """Return [len(rows), 2]: a row's largest logit, and logsumexp((logits - largest) / temperature)."""
    largest, shifted = _shift(logits, rows, temperatures)
    return torch.stack([largest, shifted.exp_().sum(dim=1).log_()], dim=1)


def deterministic_log_normalizers(
    logits: torch.Tensor, rows: torch.Tensor, temperatures: torch.Tensor
) -> torch.Tensor:
    """Return `log_normalizers` with bits that do not depend on the other rows of the batch."""
    largest, shifted = _shift(logits, rows, temperatures)
    total = _fixed_point_exp(shifted).sum(dim=1, dtype=torch.float64)
    return torch.stack([largest, (total / FIXED_POINT_ONE).log().float()], dim=1)


def _shift(
    logits: torch.Tensor, rows: torch.Tensor, temperatures: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    chosen = logits[rows]
    largest = chosen.amax(dim=1)
    return largest, chosen.sub_(largest[:, None]).div_(temperatures[:, None])


def apply_top_k_top_p_min_p(
    logits: torch.Tensor,
    temperatures: torch.Tensor,
    top_k: torch.Tensor,
    top_p: torch.Tensor,
    min_p: torch.Tensor,
) -> torch.Tensor:
    """Mask the logits that top-k, top-p or min-p rejects. Each is applied to the whole distribution."""
    sorted_logits, tokens = logits.sort(dim=1, descending=True, stable=True)
    weights = _fixed_point_exp((sorted_logits - sorted_logits[:, :1]).div_(temperatures[:, None]))
    cumulative = weights.cumsum(dim=1, dtype=torch.float64)
    top_p_threshold = (cumulative[:, -1] * top_p).where(top_p < 1, torch.inf)
    rejected = torch.arange(logits.shape[1], device=logits.device) >= top_k[:, None]
    rejected[:, 1:] |= cumulative[:, :-1] >= top_p_threshold[:, None]
    # NaN is sorted first and stays, so that sampling reports it.
    rejected |= weights < FIXED_POINT_ONE * min_p[:, None]
    mask = torch.empty_like(rejected).scatter_(1, tokens, rejected)
    return logits.masked_fill(mask, -torch.inf)


def apply_penalties(
    logits: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor, penalties: torch.Tensor
) -> None:
    """Apply frequency, presence and repetition penalties to `logits` in place.

    `rows` and `tokens` list every occurrence of a token in a row, and `penalties` is [occurrences, 3].
    """
    indices = rows * logits.shape[1] + tokens
    sorted_indices = indices.sort().values
    counts = torch.searchsorted(sorted_indices, indices, right=True) - torch.searchsorted(
        sorted_indices, indices
    )
    frequency, presence, repetition = penalties.unbind(1)
    values = logits[rows, tokens] - counts * frequency - presence
    logits[rows, tokens] = (values * repetition).where(values < 0, values / repetition)
