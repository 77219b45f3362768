"""What penalties, `logit_bias` and `min_new_tokens` do to a step's logits, as host arrays.

They are worked out from each request's tokens at every step, so preemption and restarts leave no stale state.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nibbleflow.engine.requests import NO_PENALTIES, RequestTable
from nibbleflow.kernels.upload import Ints, expand_counts


class Cells(NamedTuple):
    rows: Ints  # among the draws
    tokens: Ints
    values: NDArray[np.float32]


class Adjustments(NamedTuple):
    penalized: Cells  # one for each generated token, which may still be named by its row in the last step
    biased: Cells
    banned: Cells


def adjustments_for(table: RequestTable, slots: Ints) -> Adjustments | None:
    if not len(rows := np.flatnonzero(table.adjusted[slots])):
        return None
    slots = slots[rows]
    generated = table.length[slots] - table.prompt_length[slots]
    penalties = table.penalties[slots]
    owner, place = expand_counts(generated * (penalties != NO_PENALTIES).any(axis=1))
    said = table.tokens[slots[owner], table.prompt_length[slots[owner]] + place]

    requests = [table.requests[slot].params for slot in slots.tolist()]
    biased = Cells(
        np.repeat(rows, [len(params.biases) for params in requests]),
        np.array([token for params in requests for token in params.biased_token_ids], np.int64),
        np.array([bias for params in requests for bias in params.biases], np.float32),
    )
    stop_tokens = table.stop_tokens[slots]
    early, column = np.nonzero((stop_tokens >= 0) & (generated < table.min_new_tokens[slots])[:, None])
    banned = Cells(rows[early], stop_tokens[early, column], np.full(len(early), -np.inf, np.float32))
    return Adjustments(Cells(rows[owner], said, penalties[owner]), biased, banned)
