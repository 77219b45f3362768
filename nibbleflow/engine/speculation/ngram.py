"""Drafts by looking a request's last tokens up in its own prompt and output."""

import numpy as np

from nibbleflow.engine.requests import RequestTable
from nibbleflow.kernels.upload import IntArray

MIN_MATCH = 2


class NgramDrafter:
    """Guesses that the text goes on as it did the last time. The longer the match, the longer the draft."""

    reads_last_step = False

    def draft(
        self, table: RequestTable, slots: IntArray, max_counts: IntArray, last_rows: IntArray
    ) -> list[IntArray]:
        """Draft for each slot. A token that is still being sampled is guessed too, and then left out."""
        drafts = []
        for slot, max_count in zip(slots.tolist(), max_counts.tolist(), strict=True):
            known = table.token_ids[slot, : table.num_known_tokens[slot]]
            num_pending = int(table.num_tokens[slot]) - len(known)
            drafts.append(continuation(known, max_count + num_pending)[num_pending:])
        return drafts


def continuation(tokens: IntArray, max_count: int) -> IntArray:
    """Return what followed the latest of the longest earlier matches of the end of `tokens`."""
    ends = np.flatnonzero(tokens[:-1] == tokens[-1])
    length = 1
    while length < max(max_count, MIN_MATCH):
        reaching = ends[ends >= length]
        longer = reaching[tokens[reaching - length] == tokens[-1 - length]] if len(reaching) else reaching
        if not len(longer):
            break
        ends = longer
        length += 1
    if length < MIN_MATCH:
        return tokens[:0]
    # A match near the end means that the text repeats, so its continuation does too.
    return np.resize(tokens[ends[-1] + 1 :][:max_count], min(length, max_count))
