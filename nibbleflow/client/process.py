"""A server that runs as a child process, whatever its engine."""

import contextvars
import logging
import re
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Self

from nibbleflow.client.engine_client import EngineClient
from nibbleflow.client.server_log import ServerLog
from nibbleflow.errors import NibbleflowError
from nibbleflow.settings import child_environment

log = logging.getLogger(__name__)
START_TIMEOUT_SECONDS = 3600
STOP_TIMEOUT_SECONDS = 15
EXIT_TIMEOUT_SECONDS = 300  # a process that holds much GPU memory is slow to die
HEALTH_TIMEOUT_SECONDS = 30
API_KEY_VARIABLES = ("NIBBLEFLOW_SERVER_API_KEY", "NIBBLEFLOW_ADMIN_API_KEY")  # meant for other servers
TIMESTAMP = re.compile(r"^\d\d:\d\d:\d\d ")


class ServerProcess:
    """A child that serves at `url`. `title` names it in messages.

    The child must exit when its standard input closes, which the system does however the parent ends.
    """

    def __init__(self, title: str, url: str, command: Sequence[str], inherited_fds: Sequence[int]) -> None:
        self.title = title
        self.url = url
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,  # never inherited: an open copy would keep a dead flow run "Running"
            stderr=subprocess.STDOUT,
            pass_fds=inherited_fds,
            start_new_session=True,
            env={name: value for name, value in child_environment().items() if name not in API_KEY_VARIABLES},
        )
        self.pid = self._process.pid
        self.client = EngineClient(url)
        self._log = ServerLog()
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
        """Wait until the server is healthy, and return its client. Raise if it exits or takes too long."""
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not self.client.is_healthy():
            if self._process.poll() is not None:
                self._log_thread.join(STOP_TIMEOUT_SECONDS)
                raise NibbleflowError(f"{self.title} did not start:\n{self._cause()}")
            if time.monotonic() > deadline:
                raise NibbleflowError(
                    f"{self.title} was not ready after {START_TIMEOUT_SECONDS} s:\n{self._cause()}"
                )
            time.sleep(0.1)
        self._log.forget_errors()
        return self.client

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        """If the server fails during the block, raise with the cause from its log."""
        try:
            yield
        except NibbleflowError as error:
            if self._is_still_healthy():
                raise
            raise self._failure() from error
        # A server that fails on the last request could pass for one that only refused it.
        if not self._is_still_healthy():
            raise self._failure()

    def stop(self) -> None:
        """End the server, and return once the device's memory is free again."""
        self.client.__exit__()
        self._end_process()
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        self._log_thread.join(STOP_TIMEOUT_SECONDS)

    def _end_process(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(STOP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._await_killed_process()

    def _await_killed_process(self) -> None:
        try:
            self._process.wait(EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            log.warning("%s, process %d, was killed but has not ended.", self.title, self.pid)

    def _is_still_healthy(self) -> bool:
        """Ask twice, because the server may just have closed the idle connection."""
        return any(self.client.is_healthy(HEALTH_TIMEOUT_SECONDS) for _ in range(2))

    def _cause(self) -> str:
        return self._log.tail

    def _failure(self) -> NibbleflowError:
        self._log_thread.join(STOP_TIMEOUT_SECONDS)  # it may still be writing why
        return NibbleflowError(f"{self.title} failed in mid-run:\n{self._cause()}")

    def _relay_log(self) -> None:
        """Copy the server's output to this process's log, keeping some for an error message."""
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for raw_line in output:
                line = raw_line.decode(errors="replace").rstrip()
                self._log.add(line)
                log.info("engine: %s", TIMESTAMP.sub("", line))
