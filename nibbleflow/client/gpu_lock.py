"""Lets one flow at a time use a host's GPU. The system frees the lock when its last holder ends."""

import fcntl
import hashlib
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

log = logging.getLogger(__name__)
POLL_SECONDS = 0.1
REMINDER_SECONDS = 60


@contextmanager
def gpu_lock() -> Iterator[int]:
    """Wait for the first visible GPU's lock, and yield the lock's file descriptor.

    An engine that inherits the descriptor holds the lock for as long as it lives.
    """
    gpu_id = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    digest = hashlib.sha256(gpu_id.encode()).hexdigest()[:8]
    path = Path(tempfile.gettempdir()) / f"nibbleflow-gpu-{digest}.lock"
    # In a shared folder, another user's file may be opened but not asked to be created.
    flags = os.O_RDONLY if path.exists() else os.O_RDONLY | os.O_CREAT
    lock = os.open(path, flags, 0o644)
    try:
        _acquire(lock, path)
        yield lock
    finally:
        os.close(lock)


def _acquire(lock: int, path: Path) -> None:
    """Wait for as long as the other run lasts, which may be hours, and say so every minute."""
    started = time.monotonic()
    next_reminder = started
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            now = time.monotonic()
        if now >= next_reminder:
            log.info(
                "Waiting for the GPU, which another run on this host is using (%.0f s so far; it locks %s)",
                now - started,
                path,
            )
            next_reminder = now + REMINDER_SECONDS
        time.sleep(POLL_SECONDS)
