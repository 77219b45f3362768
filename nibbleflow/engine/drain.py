"""Finds the moment at which a staged reload can commit, without holding new requests for long."""

import logging
import time

from nibbleflow.engine.request_queue import RequestQueue

log = logging.getLogger(__name__)


class Drain:
    """A staged reload's wait for the running requests.

    New requests are held for at most `hold_seconds` at a time. If some requests outlast a hold, new ones run
    on the old weights until those have ended, and then the next hold begins. Requests that began meanwhile
    cannot put the commit off for ever: they start again on the new weights, unless they stream.
    """

    def __init__(self, scheduler: RequestQueue, hold_seconds: float) -> None:
        self.holds_new_requests = True
        self._scheduler = scheduler
        self._hold_seconds = hold_seconds
        self._changed_at = time.monotonic()
        self._long_request_ids: list[int] = []  # of the requests that outlasted the last hold
        self._is_first_hold = True

    def advance(self) -> bool:
        """Begin or end a hold when it is time. Return whether to retract the running requests and commit."""
        now = time.monotonic()
        if now < self._changed_at + self._hold_seconds:  # between holds too, so that the queue can empty
            return False
        if not self.holds_new_requests:
            while self._long_request_ids and not self._scheduler.is_unfinished(self._long_request_ids[-1]):
                self._long_request_ids.pop()
            if not self._long_request_ids:
                self.holds_new_requests = True
                self._changed_at = now
            return False
        started = [request.params for request in self._scheduler.started_requests()]
        if not (self._is_first_hold or any(params.streams for params in started)):
            return True
        log.warning("The reload waits for %d long requests. New ones run on the old weights.", len(started))
        self._long_request_ids = [params.id for params in started]
        self._is_first_hold = False
        self.holds_new_requests = False
        self._changed_at = now
        return False
