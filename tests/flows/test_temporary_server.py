"""The Prefect servers that nibbleflow starts end with it, however it ends."""

import signal
import sys

import psutil
import pytest

from tests.support.models import copy_of
from tests.support.services import (
    eventually,
    free_port,
    gone,
    processes_naming,
    proxy_for_everything,
    running,
)


@pytest.mark.parametrize("ending", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_nothing_outlives_a_release(tiny, tmp_path, ending):
    source = copy_of(tiny(), tmp_path / "source")
    command = [sys.executable, "-m", "nibbleflow", "release", source, "--name", "m", "--device", "cpu"]
    command += ["--candidate", tiny(nvfp4=True), "--dataset", "word-problems", "--num-shots", "0"]
    homes = {name: str(tmp_path / name) for name in ("NIBBLEFLOW_HOME", "PREFECT_HOME")}
    # The proxy is there to show that the temporary server is reached without it.
    with proxy_for_everything() as proxied, running(command, tmp_path / "log", **homes) as release:
        eventually(lambda: release.poll() is not None or processes_naming(f"--model-path={source}"), 300)
        assert release.poll() is None, (tmp_path / "log").read_text()
        descendants = psutil.Process(release.pid).children(recursive=True)
        (server,) = (child for child in descendants if "temporary_server" in " ".join(child.cmdline()))
        release.send_signal(ending)
        assert release.wait(60) == -ending
        assert ending == signal.SIGKILL or gone([server])
        eventually(lambda: gone(descendants))
    assert not proxied
    if ending == signal.SIGTERM:
        assert not [*tmp_path.glob("NIBBLEFLOW_HOME/work/*"), *tmp_path.glob("NIBBLEFLOW_HOME/locks/*")]


@pytest.mark.slow
def test_nothing_outlives_up(tmp_path):
    command = [sys.executable, "-m", "nibbleflow", "up", "--port", str(free_port())]
    log = tmp_path / "log"
    with running(command, log, PREFECT_HOME=str(tmp_path / "prefect"), PREFECT_UI_ENABLED="false") as up:
        eventually(lambda: up.poll() is not None or "started!" in log.read_text(), 300)
        assert up.poll() is None, log.read_text()
        descendants = psutil.Process(up.pid).children(recursive=True)
        assert len(descendants) >= 2
        up.kill()
        eventually(lambda: gone(descendants))
