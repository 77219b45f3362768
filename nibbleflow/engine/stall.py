"""Gives up on a read that never returns, as on a network file system whose server is gone."""

import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import TypeVar

import psutil

from nibbleflow.errors import NibbleflowError

T = TypeVar("T")
STALL_SECONDS = 60.0
CHECKS_PER_STALL = 12


def stalled_error(subject: object) -> NibbleflowError:
    """Return the error to raise when reading `subject` has made no progress for STALL_SECONDS."""
    return NibbleflowError(
        f"Reading {subject} made no progress for {STALL_SECONDS:g} s. Check its storage, and try again."
    )


def unless_stalled(subject: object, read: Callable[[], T]) -> T:
    """Return the result of `read`, however long it works. Raise NibbleflowError once it only waits.

    A thread that is stuck in the kernel cannot be ended, so it is left behind. It may wake at any time,
    and `read` must therefore change nothing that others use.
    """
    older_threads = set(threading.enumerate())
    started_at = time.time()
    future: Future[T] = Future()
    threading.Thread(target=_resolve, args=(future, read), name="read", daemon=True).start()
    last_activity = None
    num_idle_checks = 0
    try:
        while not wait([future], STALL_SECONDS / CHECKS_PER_STALL).done:
            activity = (_thread_times(older_threads), _child_times(started_at), _megabytes_written())
            num_idle_checks = num_idle_checks + 1 if activity == last_activity else 0
            last_activity = activity
            if num_idle_checks == CHECKS_PER_STALL:
                raise stalled_error(subject)
        return future.result()
    finally:
        del future  # with an error's traceback, it would form a cycle that holds all that was read


def _resolve(future: Future[T], read: Callable[[], T]) -> None:
    try:
        future.set_result(read())
    except BaseException as error:
        future.set_exception(error)
        del future


def _megabytes_written() -> int:
    """Return how much this process has written to files, which shows a download on threads of its own."""
    try:
        return psutil.Process().io_counters().write_chars >> 20
    except (AttributeError, OSError, ValueError, psutil.Error):  # only Linux counts it
        return 0


def _child_times(started_at: float) -> dict[int, float]:
    """Return the processor time of each child process that has been started since then."""
    times = {}
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.create_time() > started_at - 1:  # the system gives its boot time in whole seconds
                times[child.pid] = sum(child.cpu_times()[:2])
    return times


def _thread_times(older_threads: Collection[threading.Thread]) -> dict[int, float]:
    """Return the processor time of each newer thread, which grows with every byte that it reads."""
    times = {thread.id: thread.user_time + thread.system_time for thread in psutil.Process().threads()}
    newer_ids = {thread.native_id for thread in threading.enumerate() if thread not in older_threads}
    # Only Linux lists threads under their native ids. Elsewhere, the work of any thread counts.
    return {thread_id: seconds for thread_id, seconds in times.items() if thread_id in newer_ids} or times
