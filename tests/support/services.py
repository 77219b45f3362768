"""Servers on loopback, and the command line as a user runs it."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from unittest import mock
from uuid import uuid4

import httpx
import psutil
import pytest

from tests.support.scripted import serving

WITH_PREFECT = pytest.mark.xdist_group("prefect")  # one server is enough
QUICK_POLLS = {
    "PREFECT_WORKER_QUERY_SECONDS": "2",
    "PREFECT_SERVER_SERVICES_SCHEDULER_RECENT_DEPLOYMENTS_LOOP_SECONDS": "4",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return value


def answers(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).status_code == 200


@contextmanager
def running(command, log, **environment):
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env=os.environ | environment, start_new_session=True
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def proxy_for_everything():
    """Set HTTP_PROXY to a server that refuses all, and yield the list of what it was asked for."""
    requests = []
    with serving(lambda path, *_: requests.append(path) or (403, {})) as url, mock.patch.dict(os.environ):
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            del os.environ[name]
        os.environ.update(HTTP_PROXY=url, NO_PROXY="listed.invalid")
        yield requests


def cli(*arguments, status=0):
    done = subprocess.run(
        [sys.executable, "-m", "nibbleflow", *map(str, arguments)], capture_output=True, text=True
    )
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    return json.loads(done.stdout) if "--json" in arguments else done.stdout + done.stderr


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """MinIO where it is installed, else moto."""
    folder = tmp_path_factory.mktemp("s3")
    port = free_port()
    if minio := shutil.which("minio"):
        command = [minio, "server", str(folder / "data"), "--address", f"127.0.0.1:{port}", "--quiet"]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    quiet = dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
    keys = {
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
    }
    with running(command, folder / "log", **quiet, **keys):
        url = f"http://127.0.0.1:{port}"
        eventually(lambda: answers(url + ("/minio/health/cluster" if minio else "/moto-api/data.json")))
        yield url


@pytest.fixture
def bucket(s3_server, monkeypatch):
    import boto3

    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server)
    return boto3.resource("s3", endpoint_url=s3_server).create_bucket(Bucket=f"bucket-{uuid4().hex}")


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path, monkeypatch):
    monkeypatch.setenv("NIBBLEFLOW_HOME", str(tmp_path / "home"))
    return (
        str(tmp_path / "a store")
        if request.param == "folder"
        else f"s3://{request.getfixturevalue('bucket').name}/a/b/"
    )


def processes_naming(text):
    return [p for p in psutil.process_iter(["cmdline"]) if str(text) in " ".join(p.info["cmdline"] or [])]


def gone(processes):
    return all(not process.is_running() or process.status() == psutil.STATUS_ZOMBIE for process in processes)
