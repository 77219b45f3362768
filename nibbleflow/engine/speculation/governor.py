"""Switches drafts off wherever they cost more time than they save, as measured on the running engine."""

from collections import defaultdict, deque
from statistics import median

PLAIN_SAMPLES = 3
PLAIN_INTERVAL = 256  # steps after which plain ones are timed again, since the contexts grow
PROBE_INTERVAL = 16  # steps after which drafts that did not pay get another try
SMOOTHING = 0.125


class _Record:
    """What is known about batches of one size."""

    def __init__(self) -> None:
        self.plain_seconds: deque[float] = deque(maxlen=PLAIN_SAMPLES)
        self.saving = 0.0  # the average of a verifying step, in plain steps
        self.steps_since_plain = 0
        self.steps_since_drafts = 0


class Governor:
    """Compares steps with and without drafts, for each power of two of the number of requests."""

    def __init__(self) -> None:
        self._records: dict[int, _Record] = defaultdict(_Record)

    def allows_drafts(self, num_requests: int) -> bool:
        """Say whether the next step of this many requests should have drafts."""
        record = self._records[num_requests.bit_length()]
        if len(record.plain_seconds) < PLAIN_SAMPLES:
            return False
        return record.saving >= 0 or record.steps_since_drafts >= PROBE_INTERVAL

    def record_plain(self, num_requests: int, seconds: float) -> None:
        """Note the time of a step that decoded without drafts."""
        record = self._records[num_requests.bit_length()]
        record.plain_seconds.append(seconds)
        record.steps_since_plain = 0
        record.steps_since_drafts += 1

    def record_drafts(self, num_requests: int, num_tokens: int, seconds: float) -> None:
        """Note the time of a step that verified drafts, and the number of tokens that it gave."""
        record = self._records[num_requests.bit_length()]
        if not record.plain_seconds:
            return
        gain = num_tokens / num_requests
        # One stall, such as a compilation, must not switch drafts off for long.
        saving = max(gain - seconds / median(record.plain_seconds), -1)
        record.saving += SMOOTHING * (saving - record.saving)
        record.steps_since_drafts = 0
        record.steps_since_plain += 1
        if record.steps_since_plain >= PLAIN_INTERVAL:
            record.plain_seconds.clear()
