"""Processes that read files into memory shared with this one.

Threads would do, but for the GIL: every read and every hash takes it from the thread that serves.
"""

import ctypes
import mmap
import os
import subprocess
import sys
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import NamedTuple

import torch

from nibbleflow.engine.weights import read_process
from nibbleflow.engine.weights.pinning import pin
from nibbleflow.engine.weights.read_process import JOB, RESULT, copy_and_hash
from nibbleflow.errors import NibbleflowError

POLL_SECONDS = 0.001
CLOSE_ON_EXEC = 1
SUPPORTED = sys.platform == "linux"


class Stretch(NamedTuple):
    file: int
    offset: int
    length: int
    place: int  # in `ReadPool.memory`


class InlineReads:
    """Stands in for the pool on systems that have no /proc, and so no GPU path either."""

    def __init__(self, size: int) -> None:
        self.memory = torch.empty(size, dtype=torch.uint8)
        self._tickets = count()
        self._waiting: dict[int, Stretch] = {}

    def submit(self, stretches: Sequence[Stretch]) -> list[int]:
        self._waiting |= (added := {next(self._tickets): stretch for stretch in stretches})
        return list(added)

    def collect(self, tickets: list[int]) -> list[tuple[int, bytes]]:
        view = self.memory.numpy().data
        return [
            copy_and_hash(f"/dev/fd/{file}", offset, view[place : place + length])
            for file, offset, length, place in map(self._waiting.pop, tickets)
        ]

    def abandon(self) -> None:
        self._waiting.clear()

    revive = abandon


class ReadPool:
    def __init__(self, size: int, processes: int, pinned: bool) -> None:
        self._file = _memory_file()
        self._count = processes
        self._tickets = count()
        weakref.finalize(self, os.close, self._file)
        os.ftruncate(self._file, size)
        mapping = mmap.mmap(self._file, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.memory = torch.frombuffer(mapping, dtype=torch.uint8)
        if pinned:
            pin(self.memory, self)
        self._start()

    def submit(self, stretches: Sequence[Stretch]) -> list[int]:
        """Few enough for one atomic write to a pipe. Returns a ticket for each."""
        tickets = [next(self._tickets) for _ in stretches]
        with suppress(BrokenPipeError):  # `collect` says why
            os.write(self._jobs, b"".join(JOB.pack(t, *s) for t, s in zip(tickets, stretches, strict=True)))
        return tickets

    def collect(self, tickets: list[int]) -> list[tuple[int, bytes]]:
        """An errno or 0, and the digest, for each."""
        while not self._have(tickets):
            if not self._is_whole():
                raise NibbleflowError("A process that reads weights has died. Try again.")
            time.sleep(POLL_SECONDS)  # waking for each result would take the GIL as often as threads do
        return [self._done.pop(ticket) for ticket in tickets]

    def abandon(self) -> None:
        """Ends all work that was submitted. The pool is then ready for more."""
        self._stop()
        self._start()

    def revive(self) -> None:
        if not self._is_whole():
            self.abandon()

    def _is_whole(self) -> bool:
        return sum(process.poll() is None for process in self._processes) == self._count

    def _have(self, tickets: list[int]) -> bool:
        with suppress(BlockingIOError):
            for ticket, status, digest in RESULT.iter_unpack(os.read(self._results, 2048 * RESULT.size)):
                self._done[ticket] = (status, digest)
        return all(ticket in self._done for ticket in tickets)

    def _start(self) -> None:
        """All take jobs from one pipe, and end when it closes."""
        (jobs, self._jobs) = os.pipe()
        (self._results, results) = os.pipe()
        os.set_blocking(self._results, False)
        self._done: dict[int, tuple[int, bytes]] = {}
        self._processes: list[subprocess.Popen[bytes]] = []
        self._stop = weakref.finalize(self, _stop, self._processes, self._jobs, self._results)
        command = [sys.executable, "-P", read_process.__file__, str(os.getpid()), str(self._file)]
        try:
            for _ in range(self._count):
                self._processes.append(
                    subprocess.Popen(command, stdin=jobs, stdout=results, pass_fds=[self._file])
                )
        finally:
            os.close(jobs)
            os.close(results)


def _memory_file() -> int:
    """From libc, because conda's Python has no os.memfd_create, and a container's /dev/shm is too small."""
    file = ctypes.CDLL(None, use_errno=True).memfd_create(b"nibbleflow-reads", CLOSE_ON_EXEC)
    if file < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return file


def _stop(processes: list[subprocess.Popen[bytes]], *pipes: int) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.wait()
    for pipe in pipes:
        os.close(pipe)
