"""Shows how far a long step has come: as a bar on a terminal, and elsewhere as lines in the log."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context

from tqdm import tqdm

log = logging.getLogger(__name__)
Advance = Callable[[int], object]
BYTES = "B"
LOG_INTERVAL_SECONDS = 30.0


def has_terminal() -> bool:
    """Say whether standard error can show a bar."""
    return sys.stderr.isatty()


@contextmanager
def show_progress(label: str, total: int, unit: str, initial: int = 0) -> Iterator[Advance]:
    """Yield a function by which any thread adds to the work that is done. `unit` is a plural, or BYTES."""
    if has_terminal():
        bar_unit = unit if unit == BYTES else f" {unit}"
        with tqdm(
            desc=label, total=total, initial=initial, unit=bar_unit, unit_scale=unit == BYTES, leave=False
        ) as bar:
            yield bar.update
        return
    progress = _LoggedProgress(label, total, unit, initial)
    # A thread also reports a step that is stuck. Prefect finds the run of a line through the context.
    reporter = threading.Thread(target=copy_context().run, args=[progress.log_until_ended], daemon=True)
    reporter.start()
    try:
        yield progress.advance
    finally:
        progress.ended.set()
        reporter.join()


class _LoggedProgress:
    """Counts a step's work, and logs the count at intervals."""

    def __init__(self, label: str, total: int, unit: str, initial: int) -> None:
        self.ended = threading.Event()
        self._label = label
        self._total = total
        self._unit = unit
        self._initial = initial
        self._done = initial
        self._lock = threading.Lock()
        self._started_at = time.monotonic()

    def advance(self, amount: int) -> None:
        with self._lock:
            self._done += amount

    def log_until_ended(self) -> None:
        while not self.ended.wait(LOG_INTERVAL_SECONDS):
            log.info("%s", self._describe(self._done, time.monotonic() - self._started_at))

    def _describe(self, done: int, seconds: float) -> str:
        if self._unit == BYTES:
            count = f"{done / 1e6:,.1f} of {self._total / 1e6:,.1f} MB"
        else:
            count = f"{done:,} of {self._total:,} {self._unit}"
        line = f"{self._label}: {count} after {tqdm.format_interval(seconds)}"
        if self._initial < done < self._total:
            seconds_left = seconds * (self._total - done) / (done - self._initial)
            line += f", about {tqdm.format_interval(seconds_left)} left"
        return line
