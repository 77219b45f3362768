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
UPLOAD = "upload."  # holds the id of an unfinished multipart upload
PUSHED = "pushed"  # its time is that of the latest push of a version that was there already
DRAFT = PIN + "draft"  # pins files that are not a version yet
CLAIM_SECONDS = 30.0  # gc deletes only in the first third of it; the rest is for a request still on its way
PIN_SECONDS = 24 * 3600
POLL_SECONDS = 0.1


class Marks:
    """The marker files of one version: pins, claims and the state of uploads."""

    def __init__(self, storage: Storage, root: str) -> None:
        self._storage = storage
        self.root = root

    def list_all(self) -> dict[str, ObjectInfo]:
        """List the marks that exist, with the time at which each was put."""
        return self._storage.files(self.root)

    def put(self, mark: str) -> None:
        """Create a mark, or renew its time."""
        self._storage.write(f"{self.root}/{mark}", b"")

    def remove(self, mark: str) -> None:
        """Remove a mark. Removing an upload's mark also aborts that upload."""
        key = f"{self.root}/{mark}"
        if mark.startswith(UPLOAD):
            self._storage.abort_upload(key)
        else:
            self._storage.delete(key)

    def is_pinned(self) -> bool:
        """Return whether the version has a pin that has not lapsed."""
        cutoff = time.time() - PIN_SECONDS
        return any(mark.startswith(PIN) and info.modified > cutoff for mark, info in self.list_all().items())

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Keep gc away from the version during the block, after waiting for a gc that is at work on it."""
        with self._marked(PIN):
            self._wait_for_claims()
            yield

    @contextmanager
    def claimed(self) -> Iterator[Callable[[], bool]]:
        """Claim the version for gc, and yield a function that says whether deleting is still safe."""
        deadline = time.monotonic() + CLAIM_SECONDS / 3
        with self._marked(CLAIM):
            yield lambda: time.monotonic() < deadline

    @contextmanager
    def _marked(self, kind: str) -> Iterator[None]:
        """Hold a uniquely named mark of this kind during the block."""
        mark = kind + uuid4().hex
        self.put(mark)
        try:
            yield
        finally:
            with suppress(NibbleflowError, OSError):  # it lapses by itself
                self.remove(mark)

    def _wait_for_claims(self) -> None:
        """Wait until the claims that exist now are gone or have lapsed, by this host's own clock.

        Later claims need no waiting for: they see the pin.
        """
        deadline = time.monotonic() + CLAIM_SECONDS
        claims = {mark for mark in self.list_all() if mark.startswith(CLAIM)}
        if claims:
            log.info(
                "gc is at work on this version, or was killed there. Waiting up to %.0f s", CLAIM_SECONDS
            )
        while claims and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            claims &= self.list_all().keys()
        for mark in claims:
            self.remove(mark)
