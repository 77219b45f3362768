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

from nibbleflow.engine import stall
from nibbleflow.engine.weights import read_process
from nibbleflow.engine.weights.pinning import pin
from nibbleflow.engine.weights.read_process import JOB, RESULT, copy_and_hash
from nibbleflow.errors import NibbleflowError

POLL_SECONDS = 0.001
EXIT_SECONDS = 5  # a killed process lives on for as long as it is stuck in the kernel
MFD_CLOEXEC = 1
POOL_SUPPORTED = sys.platform == "linux"


class ReadRequest(NamedTuple):
    """A range of an open file's bytes, and where in the pool's memory it goes."""

    fd: int
    file_offset: int
    length: int
    memory_offset: int


class InlineReadPool:
    """A stand-in for ReadPool that reads in the caller's thread, on systems without /proc and so no GPU."""

    def __init__(self, size: int) -> None:
        self.memory = torch.empty(size, dtype=torch.uint8)
        self._tickets = count()
        self._pending: dict[int, ReadRequest] = {}

    def submit(self, requests: Sequence[ReadRequest]) -> list[int]:
        """Queue reads, and return a ticket for each."""
        tickets = [next(self._tickets) for _ in requests]
        self._pending.update(zip(tickets, requests, strict=True))
        return tickets

    def collect(self, tickets: list[int]) -> list[tuple[int, bytes]]:
        """Do the reads now, and return each one's status and digest."""
        memory = self.memory.numpy().data
        return [
            copy_and_hash(f"/dev/fd/{fd}", file_offset, memory[memory_offset : memory_offset + length])
            for fd, file_offset, length, memory_offset in map(self._pending.pop, tickets)
        ]

    def cancel_all(self) -> None:
        """Forget every queued read."""
        self._pending.clear()

    def restart_if_dead(self) -> None:
        """Forget every queued read. There are no processes to restart."""
        self._pending.clear()


class ReadPool:
    """Reader processes, and the shared memory that they fill."""

    def __init__(self, size: int, num_processes: int, pinned: bool) -> None:
        self._size = size
        self._num_processes = num_processes
        self._pinned = pinned
        self._tickets = count()
        self._map_memory()
        self._start()

    def submit(self, requests: Sequence[ReadRequest]) -> list[int]:
        """Start reads, and return a ticket for each. They must be few enough for one atomic pipe write."""
        tickets = [next(self._tickets) for _ in requests]
        jobs = b"".join(JOB.pack(ticket, *request) for ticket, request in zip(tickets, requests, strict=True))
        with suppress(BrokenPipeError):  # `collect` says why
            os.write(self._jobs_pipe, jobs)
        return tickets

    def collect(self, tickets: list[int]) -> list[tuple[int, bytes]]:
        """Wait for the reads, and return each one's status and digest, as `copy_and_hash` gives them."""
        num_results = len(self._results)
        deadline = time.monotonic() + stall.STALL_SECONDS
        while not self._poll_results(tickets):
            if not self._all_alive():
                raise NibbleflowError("A process that reads weights has died. Try again.")
            if len(self._results) > num_results:
                num_results = len(self._results)
                deadline = time.monotonic() + stall.STALL_SECONDS
            elif time.monotonic() > deadline:
                raise stall.stalled_error("the weights")
            time.sleep(POLL_SECONDS)  # waking for each result would take the GIL as often as threads do
        return [self._results.pop(ticket) for ticket in tickets]

    def cancel_all(self) -> None:
        """End all submitted reads by restarting the processes. The pool is then ready for more."""
        self._stop()
        if any(process.poll() is None for process in self._processes):
            self._map_memory()  # its read may yet return, into the memory that it has
        self._start()

    def restart_if_dead(self) -> None:
        """Restart the processes if any of them has died."""
        if not self._all_alive():
            self.cancel_all()

    def _map_memory(self) -> None:
        """Allocate the memory that the next processes will share."""
        self._memory_fd = _create_memfd()
        weakref.finalize(self, os.close, self._memory_fd)
        os.ftruncate(self._memory_fd, self._size)
        mapping = mmap.mmap(self._memory_fd, self._size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.memory = torch.frombuffer(mapping, dtype=torch.uint8)
        if self._pinned:
            pin(self.memory, self)

    def _all_alive(self) -> bool:
        return sum(process.poll() is None for process in self._processes) == self._num_processes

    def _poll_results(self, tickets: list[int]) -> bool:
        """Take in the results that have arrived, and return whether all of `tickets` have one."""
        with suppress(BlockingIOError):
            for ticket, status, digest in RESULT.iter_unpack(os.read(self._results_pipe, 2048 * RESULT.size)):
                self._results[ticket] = (status, digest)
        return all(ticket in self._results for ticket in tickets)

    def _start(self) -> None:
        """Start the processes. All take jobs from one pipe, and end when it closes."""
        child_stdin, self._jobs_pipe = os.pipe()
        self._results_pipe, child_stdout = os.pipe()
        os.set_blocking(self._results_pipe, False)
        self._results: dict[int, tuple[int, bytes]] = {}
        self._processes: list[subprocess.Popen[bytes]] = []
        self._stop = weakref.finalize(
            self, _stop_processes, self._processes, self._jobs_pipe, self._results_pipe
        )
        command = [sys.executable, "-P", read_process.__file__, str(os.getpid()), str(self._memory_fd)]
        try:
            for _ in range(self._num_processes):
                self._processes.append(
                    subprocess.Popen(
                        command, stdin=child_stdin, stdout=child_stdout, pass_fds=[self._memory_fd]
                    )
                )
        finally:
            os.close(child_stdin)
            os.close(child_stdout)


def _create_memfd() -> int:
    """Create an anonymous file in memory, since a container's /dev/shm is too small.

    This calls libc, because conda's Python has no os.memfd_create.
    """
    fd = ctypes.CDLL(None, use_errno=True).memfd_create(b"nibbleflow-reads", MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def _stop_processes(processes: list[subprocess.Popen[bytes]], *pipes: int) -> None:
    for process in processes:
        process.kill()
    deadline = time.monotonic() + EXIT_SECONDS
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
    for pipe in pipes:
        os.close(pipe)
