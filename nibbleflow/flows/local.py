"""Runs a Prefect server, work pool and worker on this machine, with nibbleflow's flows deployed."""

import json
import logging
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from prefect.client.base import PrefectHttpxSyncClient
from prefect.settings import get_current_settings
from prefect.workers.process import ProcessWorker

from nibbleflow.errors import NibbleflowError
from nibbleflow.settings import child_environment, work_folder

log = logging.getLogger(__name__)
POOL = "nibbleflow"
START_SECONDS = 300
STOP_SECONDS = 20  # more than the supervisor's own grace
PREFECT = [sys.executable, "-P", "-m", "prefect", "--no-prompt"]


def run_locally(port: int, environment: dict[str, str]) -> None:
    """Run the server and a worker until this is interrupted, or one of them ends."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise NibbleflowError(
            f"Cannot listen on port {port} ({error.strerror}). Try another --port."
        ) from None
    api = f"http://127.0.0.1:{port}/api"
    environment = child_environment() | environment | {"PREFECT_API_URL": api}
    environment["PREFECT_HOME"] = str(get_current_settings().home.absolute())  # they run in another folder
    start_server = ["server", "start", "--host", "127.0.0.1", "--port", str(port), "--analytics-off"]
    with _running(start_server, environment) as server:
        _await_health(api, server)
        deploy(api, environment)
        with _running(
            ["worker", "start", "--pool", POOL, "--install-policy", "never"], environment
        ) as worker:
            log.info("Ready. In another shell: export PREFECT_API_URL=%s", api)
            while server.poll() is None and worker.poll() is None:
                time.sleep(0.5)
            raise NibbleflowError(
                f"Prefect's {'worker' if server.poll() is None else 'server'} ended; see above."
            )


def create_pool(api: str, name: str) -> None:
    """Create a process pool through the API. `prefect work-pool create` would have the server ask GitHub."""
    pool = {
        "name": name,
        "type": "process",
        "base_job_template": ProcessWorker.get_default_base_job_template(),
    }
    # Prefect's client tries again when the server's database is busy.
    with PrefectHttpxSyncClient(raise_on_all_errors=False, timeout=60, trust_env=False) as client:
        reply = client.post(f"{api}/work_pools/", json=pool)
    if reply.status_code not in (201, 409):
        raise NibbleflowError(
            f"Prefect's server made no work pool (HTTP {reply.status_code}): {reply.text[:300]}"
        )


def deploy(api: str, environment: dict[str, str]) -> None:
    """Deploy the flows that prefect.yaml lists."""
    create_pool(api, POOL)
    package = Path(__file__).parents[1]
    listing = next(
        path for folder in (package, package.parent) if (path := folder / "prefect.yaml").is_file()
    )
    with work_folder() as work:
        (work / "prefect.yaml").write_bytes(listing.read_bytes())
        command = [*PREFECT, "deploy", "--all"]
        try:
            done = subprocess.run(
                command, cwd=work, env=environment, capture_output=True, text=True, timeout=START_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise NibbleflowError(f"The flows were not deployed within {START_SECONDS} s.") from None
    if done.returncode:
        raise NibbleflowError(f"The flows were not deployed:\n{(done.stdout + done.stderr)[-2000:]}")


def _await_health(api: str, server: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if httpx.get(f"{api}/health", trust_env=False).is_success:
                return
        time.sleep(0.2)
    raise NibbleflowError("Prefect's server did not start; see above.")


@contextmanager
def _running(arguments: list[str], environment: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    """Run a Prefect command under a supervisor, which ends it and its descendants with this process."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "nibbleflow.client.peers.supervisor"],
        stdin=subprocess.PIPE,
        stdout=sys.stderr,
        env=environment,
        start_new_session=True,
    )
    assert process.stdin is not None
    try:
        order = {"command": [*PREFECT, *arguments], "environment": environment}
        process.stdin.write(json.dumps(order).encode() + b"\n")
        process.stdin.flush()
        yield process
    finally:
        with suppress(BrokenPipeError):
            process.stdin.close()
        try:
            process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
