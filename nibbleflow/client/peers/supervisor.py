"""Runs a server that knows nothing of nibbleflow, and ends it and all its descendants with the flow.

The first line of standard input holds the server's command and environment, as JSON. The end of that
input, SIGTERM or the server's own exit ends them all. This process exits last, so its exit means that
their GPU memory is free.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from select import select
from tempfile import TemporaryDirectory

import psutil

GRACE_SECONDS = 10  # for the server to remove its shared memory and sockets
POLL_SECONDS = 0.05
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36


def supervise() -> None:
    """Run the server that standard input describes, until it or the parent ends."""
    line = sys.stdin.readline()
    if not line:
        return
    order = json.loads(line)
    received_signals: list[int] = []
    for stop_signal in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(stop_signal, lambda number, _: received_signals.append(number))
    _prctl(PR_SET_CHILD_SUBREAPER, 1)  # orphans stay descendants, even those in a session of their own
    # `python -m` puts the working folder on the server's path, so it gets an empty one.
    with TemporaryDirectory(prefix="nibbleflow-server-", ignore_cleanup_errors=True) as folder:
        server = subprocess.Popen(
            order["command"],
            env=order["environment"],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            preexec_fn=lambda: _prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        try:
            while not (received_signals or _has_input_ended()):
                if server.poll() is not None:
                    print(f"The server's process ended {_describe_exit(server.returncode)}.", flush=True)
                    return
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(GRACE_SECONDS)
        finally:
            _kill_descendants()


def _has_input_ended() -> bool:
    """Wait a moment for standard input to become readable, which after its one line means its end."""
    readable, _, _ = select([sys.stdin], [], [], POLL_SECONDS)
    return bool(readable)


def _describe_exit(status: int) -> str:
    return f"by signal {-status}" if status < 0 else f"with status {status}"


def _kill_descendants() -> None:
    """Kill and reap until none is left, since one may start another meanwhile."""
    while descendants := {*psutil.Process().children(recursive=True), *_live_session_members()}:
        for descendant in descendants:
            with suppress(psutil.Error):
                descendant.kill()
        time.sleep(POLL_SECONDS)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _live_session_members() -> Iterator[psutil.Process]:
    """Yield the others in the session that this process leads, for systems that give orphans to init."""
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid and pid != os.getpid() and os.getsid(pid) == os.getpid():
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE:
                    yield process


def _prctl(setting: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(setting, ctypes.c_ulong(value), 0, 0, 0)


if __name__ == "__main__":
    supervise()
