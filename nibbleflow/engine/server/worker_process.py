"""Starts and stops the worker."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

from nibbleflow.settings import child_environment

SOCKET_BUFFER_BYTES = 4 << 20


class WorkerProcess:
    def __init__(self) -> None:
        self.started = time.monotonic()
        self.connection, theirs = socket.socketpair()
        with theirs:
            for end in (self.connection, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER_BYTES)
            # -P: a stray module in the working folder must not shadow a library.
            command = [sys.executable, "-P", "-m", "nibbleflow.engine.worker", str(theirs.fileno())]
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=2,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=child_environment(),
            )

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self.connection.close()
