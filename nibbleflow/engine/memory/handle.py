"""Names a buffer that the engine shares with whoever sends it weights. It needs no torch."""

import os
from pathlib import Path
from typing import NamedTuple

from nibbleflow.errors import NibbleflowError

NUM_SLOTS = 2  # the sender fills one while the engine reads the other
ALIGNMENT_BYTES = 256
FILE_PREFIX = "nibbleflow-bucket-"


class BucketEntry(NamedTuple):
    """One tensor in a slot."""

    name: str
    dtype: str  # as safetensors spells it
    shape: list[int]
    offset: int  # in bytes, from the slot's start


class BufferHandle(NamedTuple):
    """All that another process needs to open the buffer."""

    slot_bytes: int
    gpu: str | None  # the card's UUID, or None for host memory
    key: str  # CUDA's IPC handle in hexadecimal, or the random name of a file in memory
    path: str | None = None  # of that file, under /proc

    def open_file(self) -> int:
        """Open a buffer in host memory. On another host, its path would name some other file."""
        path = Path(self.path or "")
        try:
            if str(path.readlink()) == f"/memfd:{FILE_PREFIX}{self.key} (deleted)":
                return os.open(path, os.O_RDWR)
        except OSError:
            pass
        raise NibbleflowError("The engine's buffer cannot be opened: it has another host, container or user.")


def aligned(offset: int) -> int:
    """Round an offset in a slot up to where a tensor may begin."""
    return offset + -offset % ALIGNMENT_BYTES
