"""Provides the Prefect server to which a flow run in this process reports."""

import atexit
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import httpx
from prefect.client.orchestration import get_client
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

from nibbleflow.errors import NibbleflowError
from nibbleflow.files.atomic import taking_turns
from nibbleflow.flows.temporary_server import STOP_SECONDS
from nibbleflow.settings import bypass_proxy_for_loopback, child_environment


class TemporaryServer:
    """This process's own server. It is started at the first need, and ends however the process ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._url = ""

    def url(self) -> str:
        """Return the address of its API, after starting it if it does not run."""
        with self._lock:
            if not self._process or self._process.poll() is not None:
                # Two servers that set up one new database at the same time would fail.
                lock = get_current_settings().home / ".nibbleflow-start"
                with taking_turns(lock, "starting a temporary Prefect server"):
                    self._start()
            return self._url

    def stop(self) -> None:
        """End the server if it runs, and wait for that. It kills itself if it is slow to stop."""
        if self._process and self._process.stdin:
            self._process.stdin.close()
            try:
                self._process.wait(2 * STOP_SECONDS)
            except subprocess.TimeoutExpired:
                self._process.kill()

    def _start(self) -> None:
        settings = get_current_settings()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "nibbleflow.flows.temporary_server", str(listener.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # so that after Ctrl-C it can still record how the run ended
                env=child_environment() | settings.to_environment_variables(exclude_unset=True),
            )
        seconds = settings.server.ephemeral.startup_timeout_seconds
        try:
            # The request waits in the socket's queue until the server is ready, and fails if it exits.
            httpx.get(f"{self._url}/health", timeout=seconds, trust_env=False).raise_for_status()
        except httpx.HTTPError as error:
            self.stop()
            raise NibbleflowError(
                f"Prefect's temporary server ended, or was not ready within {seconds} s ({error}); see above."
            ) from None


temporary_server = TemporaryServer()
atexit.register(temporary_server.stop)


@contextmanager
def reporting_to_server() -> Iterator[None]:
    """Point Prefect at the temporary server during the block, unless another is configured."""
    bypass_proxy_for_loopback()
    settings = get_current_settings()
    if settings.api.url or not settings.server.ephemeral.enabled:
        yield
        return
    with temporary_settings({PREFECT_API_URL: temporary_server.url()}):
        yield


def require_server() -> None:
    """Start the temporary server if none is configured, and explain one that does not answer."""
    try:
        with reporting_to_server(), get_client(sync_client=True) as client:
            problem: object = client.api_healthcheck()
    except (RuntimeError, ValueError) as error:
        problem = error
    if problem:
        raise NibbleflowError(
            f"Prefect's server is not available ({problem}). Start the one at PREFECT_API_URL, "
            "or unset that to use a temporary one."
        )
