"""Starts an engine as a child process that cannot outlive its parent."""

import contextvars
import logging
import re
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from nibbleflow.client.engine_client import EngineClient
from nibbleflow.errors import NibbleflowError
from nibbleflow.options.common import Device
from nibbleflow.settings import child_environment

log = logging.getLogger(__name__)
START_TIMEOUT_SECONDS = 3600
STOP_TIMEOUT_SECONDS = 15
LOG_LINES_KEPT = 20
API_KEY_VARIABLES = ("NIBBLEFLOW_SERVER_API_KEY", "NIBBLEFLOW_ADMIN_API_KEY")  # meant for other servers
TIMESTAMP = re.compile(r"^\d\d:\d\d:\d\d ")


def execution_flags(tp_size: int, emulate_w4a4: bool, deterministic: bool = False) -> list[str]:
    """Return the flags of `serve` that say how it runs a model."""
    flags = [f"--tp={tp_size}"]
    if emulate_w4a4:
        flags.append("--emulate-w4a4")
    if deterministic:
        flags.append("--enable-deterministic-inference")
    return flags


class EngineProcess:
    """An engine that runs as a child process, on a free loopback port.

    The child exits when its standard input closes, which the system does however the parent ends.
    `lock` is the descriptor from `gpu_lock`, for the child to inherit.
    """

    def __init__(
        self, folder: Path, device: Device = "auto", flags: Sequence[str] = (), lock: int | None = None
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:  # bound here, so no one can take the port
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            command = [sys.executable, "-P", "-m", "nibbleflow", "serve", f"--model-path={folder.absolute()}"]
            command += [f"--device={device}", f"--inherited-socket={listener.fileno()}", *flags]
            inherited_fds = [listener.fileno()]
            if lock is not None:
                inherited_fds.append(lock)
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,  # never inherited: an open copy would keep a dead flow run "Running"
                stderr=subprocess.STDOUT,
                pass_fds=inherited_fds,
                start_new_session=True,
                env={
                    name: value
                    for name, value in child_environment().items()
                    if name not in API_KEY_VARIABLES
                },
            )
        self.pid = self._process.pid
        self.client = EngineClient(self.url)
        self._last_lines: deque[str] = deque(maxlen=LOG_LINES_KEPT)
        # With the caller's context, so that Prefect files the engine's log under the flow run.
        self._log_thread = threading.Thread(
            target=contextvars.copy_context().run, args=[self._relay_log], daemon=True
        )
        self._log_thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def wait_until_ready(self) -> EngineClient:
        """Wait until the engine is healthy, and return its client. Raise if it exits or takes too long."""
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not self.client.is_healthy():
            if self._process.poll() is not None:
                self._log_thread.join(STOP_TIMEOUT_SECONDS)
                raise NibbleflowError("The engine did not start:\n" + "\n".join(self._last_lines))
            if time.monotonic() > deadline:
                raise NibbleflowError(f"The engine was not ready after {START_TIMEOUT_SECONDS} s.")
            time.sleep(0.1)
        return self.client

    def stop(self) -> None:
        """End the engine, and return once the device's memory is free again."""
        self.client.__exit__()
        self._process.terminate()
        try:
            self._process.wait(STOP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._log_thread.join(STOP_TIMEOUT_SECONDS)

    def _relay_log(self) -> None:
        """Copy the engine's output to this process's log, keeping the last lines for an error message."""
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for raw_line in output:
                line = raw_line.decode(errors="replace").rstrip()
                self._last_lines.append(line)
                log.info("engine: %s", TIMESTAMP.sub("", line))
