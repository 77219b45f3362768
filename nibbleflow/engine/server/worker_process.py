"""Starts and stops the worker."""

import logging
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

from nibbleflow.settings import child_environment

log = logging.getLogger(__name__)
SOCKET_BUFFER_BYTES = 4 << 20
EXIT_SECONDS = 60  # a killed process lives on for as long as it is stuck in the kernel


class WorkerProcess:
    """The process that runs the model, and the front process's end of the socket to it."""

    def __init__(self) -> None:
        self.started_at = time.monotonic()
        self.connection, worker_end = socket.socketpair()
        with worker_end:
            for end in (self.connection, worker_end):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER_BYTES)
            # -P: a stray module in the working folder must not shadow a library.
            command = [sys.executable, "-P", "-m", "nibbleflow.engine.worker", str(worker_end.fileno())]
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=2,
                pass_fds=[worker_end.fileno()],
                start_new_session=True,
                env=child_environment(),
            )

    def close(self) -> None:
        """Kill the worker's process group, and wait for the worker to end."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        try:
            self._process.communicate(timeout=EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            log.warning("The worker, process %d, was killed but has not ended.", self._process.pid)
        self.connection.close()
