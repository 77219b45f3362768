"""One real server for the tests of the HTTP contract. A test that changes its state must change it back."""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from nibbleflow.client.launch import EngineProcess
from tests.support.services import answers, eventually, free_port, running

GREEDY = {"temperature": 0, "ignore_eos": True}
ONE_SERVER = pytest.mark.xdist_group("engine")


@pytest.fixture(scope="session")
def engine(tiny):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NIBBLEFLOW_SERVER_API_KEY", "meant for another server")
        process = EngineProcess(tiny("qwen2"), "cpu")
    with process:
        process.wait_until_ready()
        yield process


@pytest.fixture(scope="session")
def http(engine):
    with httpx.Client(base_url=engine.url, timeout=60, trust_env=False) as client:
        yield client


def generate(http, sampling=None, **body):
    reply = http.post("/generate", json={"sampling_params": GREEDY | (sampling or {})} | body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def events(reply):
    """Parse the events of a stream, which must end properly."""
    assert reply.status_code == 200 and reply.headers["content-type"].startswith("text/event-stream")
    *lines, end, rest = reply.text.split("\n\n")
    assert (end, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in lines]


def stream(http, sampling=None, **body):
    return events(
        http.post("/generate", json={"sampling_params": GREEDY | (sampling or {}), "stream": True} | body)
    )


def metrics(http):
    from prometheus_client.parser import text_string_to_metric_families

    families = text_string_to_metric_families(http.get("/metrics").text)
    return {
        sample.name.removeprefix("sglang:"): sample.value for family in families for sample in family.samples
    }


@contextmanager
def serving(folder, scratch, *flags, patch=""):
    """Yield a server's process and a client. Each of its processes first runs the code `patch`."""
    (scratch / "sitecustomize.py").write_text(patch)
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "nibbleflow", "serve", f"--model={folder}", f"--port={port}"]
    path = os.pathsep.join([str(scratch), str(Path(__file__).parents[2])])
    with (
        running([*command, "--device=cpu", *flags], scratch / "log", PYTHONPATH=path) as process,
        httpx.Client(base_url=url, timeout=120, trust_env=False) as client,
    ):
        eventually(lambda: process.poll() is not None or answers(f"{url}/health"), 120)
        assert process.poll() is None, (scratch / "log").read_text()
        yield process, client


def peak_memory(pid):
    """Return the most memory that a process has held since the last call."""
    status = Path(f"/proc/{pid}/status").read_text()
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return int(status.partition("VmHWM:")[2].split()[0]) << 10
