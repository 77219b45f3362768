"""Keeps gc and writers out of each other's way, with no lock that a killed process could leave shut.

A writer pins a version and then looks for gc's claim; gc claims it and then looks for pins. Whoever comes
second sees the other. gc gives way to a pin, and a writer waits until the claim is gone or has lapsed.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from uuid import uuid4

from nibbleflow.errors import NibbleflowError
from nibbleflow.registry.storage.interface import ObjectInfo, Storage

log = logging.getLogger(__name__)
PIN = "pin."
CLAIM = "claim."
UPLOAD = "upload."
PUSHED = "pushed"
DRAFT = PIN + "draft"
CLAIM_SECONDS = 30.0  # gc deletes only in the first third of it; the rest is for a request still on its way
PIN_SECONDS = 24 * 3600
POLL_SECONDS = 0.1


class Marks:
    def __init__(self, storage: Storage, root: str) -> None:
        self._storage = storage
        self.root = root

    def present(self) -> dict[str, ObjectInfo]:
        return self._storage.files(self.root)

    def put(self, mark: str) -> None:
        self._storage.write(f"{self.root}/{mark}", b"")

    def remove(self, mark: str) -> None:
        key = f"{self.root}/{mark}"
        (self._storage.abandon_upload if mark.startswith(UPLOAD) else self._storage.delete)(key)

    def is_pinned(self) -> bool:
        oldest = time.time() - PIN_SECONDS
        return any(mark.startswith(PIN) and found.modified > oldest for mark, found in self.present().items())

    @contextmanager
    def pinned(self) -> Iterator[None]:
        with self._marked(PIN):
            self._outwait_claims()
            yield

    @contextmanager
    def claimed(self) -> Iterator[Callable[[], bool]]:
        """Yields whether deleting is still safe."""
        deadline = time.monotonic() + CLAIM_SECONDS / 3
        with self._marked(CLAIM):
            yield lambda: time.monotonic() < deadline

    @contextmanager
    def _marked(self, kind: str) -> Iterator[None]:
        self.put(mark := kind + uuid4().hex)
        try:
            yield
        finally:
            with suppress(NibbleflowError, OSError):  # it lapses by itself
                self.remove(mark)

    def _outwait_claims(self) -> None:
        """Later claims need no waiting for: they see the pin. Only this host's own clock is used."""
        deadline = time.monotonic() + CLAIM_SECONDS
        if claims := {mark for mark in self.present() if mark.startswith(CLAIM)}:
            log.info(
                "gc is at work on this version, or was killed there. Waiting up to %.0f s", CLAIM_SECONDS
            )
        while claims and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            claims &= self.present().keys()
        for mark in claims:
            self.remove(mark)
