"""The interface of what guesses a request's next tokens."""

from collections.abc import Sequence
from typing import Protocol

from nibbleflow.engine.requests import RequestTable
from nibbleflow.kernels.upload import IntArray

NO_ROW = -1


class Drafter(Protocol):
    """A source of draft tokens."""

    reads_last_step: bool  # whether it can draft only once the last step has finished

    def draft(
        self, table: RequestTable, slots: IntArray, max_counts: IntArray, last_rows: IntArray
    ) -> Sequence[IntArray]:
        """Guess up to `max_counts` tokens to follow each slot's newest one. Their pages are allocated.

        `last_rows` has the row of the last step that sampled that token, or NO_ROW.
        """
