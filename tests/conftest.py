import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings

SANDBOX = Path(tempfile.mkdtemp(prefix="nibbleflow-tests-"))
for name in [name for name in os.environ if name.startswith(("PREFECT_", "AWS_", "NIBBLEFLOW_"))]:
    del os.environ[name]
os.environ.update(
    NIBBLEFLOW_HOME=str(SANDBOX / "home"),
    PREFECT_HOME=str(SANDBOX / "prefect"),
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    AWS_ACCESS_KEY_ID="testing-key",
    AWS_SECRET_ACCESS_KEY="testing-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",  # until a test names its own server
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_EC2_METADATA_DISABLED="true",
)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")
pytest_plugins = [
    "tests.support.models",
    "tests.support.hub",
    "tests.support.services",
    "tests.support.engine",
]


def pytest_collection_modifyitems(items):
    from nibbleflow.engine.backends.device import gpu_unsupported_reason

    if obstacle := gpu_unsupported_reason():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {obstacle}"))


def pytest_unconfigure():
    shutil.rmtree(SANDBOX, ignore_errors=True)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(
    params=[
        pytest.param({"device": "cpu"}, id="cpu"),
        pytest.param({"device": "cuda", "staging": "device"}, id="cuda", marks=pytest.mark.gpu),
        pytest.param({"device": "cuda", "staging": "host"}, id="cuda-host-staging", marks=pytest.mark.gpu),
    ]
)
def placement(request):
    """Engine options for each place where a reload can be staged."""
    return request.param


@pytest.fixture(scope="session")
def peers():
    """SGLang's and AutoAWQ's code, which `make test` unpacks."""
    if not (folder := Path(__file__).parents[1] / ".venv/peers").is_dir():
        pytest.skip("run `make .venv/peers` first")
    return folder


@pytest.fixture(scope="session")
def shared():
    """Reference material that is kept beside the repository, not in it."""
    folder = Path(os.environ.get("REFERENCE_DATA", Path(__file__).parents[2] / "shared"))
    if not (folder / "checkpoints").is_dir():
        pytest.skip(f"no reference data in {folder}")
    return folder
