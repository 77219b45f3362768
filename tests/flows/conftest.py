"""One Prefect server for these tests. It ends with them, because it is never idle."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from nibbleflow.checkpoint.verify import manifest_for
from nibbleflow.client.engine_client import EngineClient
from nibbleflow.client.launchers import OwnLauncher
from nibbleflow.lifecycle.engine_slot import ColdStart, EngineSlot
from tests.support.scripted import Script, knowing, serving
from tests.support.services import QUICK_POLLS, answers, eventually, free_port, processes_naming, running


@pytest.fixture(scope="package")
def service(tmp_path_factory, s3_server):
    """`nibbleflow up`. Gives the API's URL, and the folder with its log and its worker's home."""
    port = free_port()
    folder = tmp_path_factory.mktemp("service")
    environment = QUICK_POLLS | {"AWS_ENDPOINT_URL": s3_server, "NIBBLEFLOW_HOME": str(folder / "home")}
    command = [sys.executable, "-m", "nibbleflow", "up", "--port", str(port)]
    with running(command, folder / "log", **environment, PREFECT_UI_ENABLED="false") as up:
        try:
            eventually(lambda: up.poll() is not None or "Ready." in (folder / "log").read_text(), 300)
            assert up.poll() is None, (folder / "log").read_text()
            yield f"http://127.0.0.1:{port}/api", folder
        finally:
            up.terminate()
            up.wait(60)
    assert up.returncode == 0 and not answers(f"http://127.0.0.1:{port}/api/health")


@pytest.fixture
def prefect(service, monkeypatch, tmp_path):
    """Flows report to that server, in this process too, and must leave no process or work behind."""
    from prefect.settings import PREFECT_API_URL, temporary_settings

    monkeypatch.setenv("PREFECT_API_URL", service[0])
    monkeypatch.setenv("NIBBLEFLOW_HOME", str(tmp_path / "home"))
    with temporary_settings({PREFECT_API_URL: service[0]}):
        yield service[0]
    assert not list((tmp_path / "home").glob("work/*")) and not processes_naming(tmp_path)


@pytest.fixture
def api(prefect):
    """Prefect's own client, which tries again after the 503 that a busy SQLite database causes."""
    from prefect.client.base import PrefectHttpxSyncClient

    with PrefectHttpxSyncClient(base_url=prefect, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture
def scripted_engine(monkeypatch):
    """In place of real engines, a server that names a folder's weights and knows what the test says."""
    script = Script(lambda n: {"text": knowing(state["knows"])(n), "version": state["version"]})
    state = {}

    def start(self, folder, flags, lock):
        state["version"] = manifest_for(folder).weight_version
        state["deterministic"] = "--enable-deterministic-inference" in flags
        client = EngineClient(url)
        process = SimpleNamespace(
            url=url, client=client, wait_until_ready=lambda: client, explaining_failure=nullcontext
        )
        return nullcontext(process)

    def respond(path, body, headers):
        info = {
            "model_path": "m",
            "weight_version": state["version"],
            "enable_deterministic_inference": state["deterministic"],
        }
        return (200, info) if path == "/get_model_info" else script(path, body, headers)

    with serving(respond) as url:
        monkeypatch.setattr(OwnLauncher, "start", start)
        monkeypatch.setattr(EngineSlot, "reload", lambda self, served, folder: ColdStart("scripted"))
        yield state
