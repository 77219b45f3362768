"""What penalties, `logit_bias` and `min_new_tokens` do to a step's logits, as host arrays.

They are worked out from each request's tokens at every step, so preemption and restarts leave no stale state.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nibbleflow.engine.requests import NO_PENALTIES, RequestTable
from nibbleflow.kernels.upload import IntArray, expand_counts


class LogitEntries(NamedTuple):
    """Single entries of the logits, each with the value to apply to it."""

    rows: IntArray  # in the sampling batch
    token_ids: IntArray
    values: NDArray[np.float32]


class LogitAdjustments(NamedTuple):
    """All changes to a step's logits that come before sampling."""

    penalized: LogitEntries  # one for each output token; the newest may still be a placeholder
    biased: LogitEntries
    banned: LogitEntries  # stop tokens of requests that are short of `min_new_tokens`


def build_adjustments(table: RequestTable, slots: IntArray, positions: IntArray) -> LogitAdjustments | None:
    """Return the adjustments for sampling these slots at these positions, or None if no request has any."""
    rows = np.flatnonzero(table.adjusts_logits[slots])
    if not len(rows):
        return None
    slots = slots[rows]
    output_lengths = positions[rows] - table.prompt_length[slots]

    penalties = table.penalties[slots]
    has_penalties = (penalties != NO_PENALTIES).any(axis=1)
    request_index, offsets = expand_counts(output_lengths * has_penalties)
    token_slots = slots[request_index]
    output_ids = table.token_ids[token_slots, table.prompt_length[token_slots] + offsets]
    penalized = LogitEntries(rows[request_index], output_ids, penalties[request_index])

    requests = [table.requests[slot].params for slot in slots.tolist()]
    biased = LogitEntries(
        np.repeat(rows, [len(params.biases) for params in requests]),
        np.array([token for params in requests for token in params.biased_token_ids], np.int64),
        np.array([bias for params in requests for bias in params.biases], np.float32),
    )

    stop_token_ids = table.stop_token_ids[slots]
    too_short = output_lengths < table.min_new_tokens[slots]
    banned_index, columns = np.nonzero((stop_token_ids >= 0) & too_short[:, None])
    banned = LogitEntries(
        rows[banned_index],
        stop_token_ids[banned_index, columns],
        np.full(len(banned_index), -np.inf, np.float32),
    )
    return LogitAdjustments(penalized, biased, banned)
