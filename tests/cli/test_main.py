"""What all commands have in common."""

import subprocess
import sys

import pytest

from tests.support.services import cli


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        (
            "nibbleflow.cli.main",
            {"torch", "prefect", "boto3", "transformers", "huggingface_hub", "pydantic", "numpy"},
        ),
        ("nibbleflow.engine.server.serve", {"torch", "prefect", "boto3", "transformers"}),
        ("nibbleflow.checkpoint.verify", {"torch"}),
        ("nibbleflow.engine.choice", {"prefect", "transformers", "modelopt", "flashinfer", "humming"}),
    ],
)
def test_heavy_libraries_load_only_where_they_are_used(module, unwanted):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"], text=True
    )
    assert not unwanted & set(loaded.split())


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["release", "owner/model"], 2, "name"),
        (["release", "owner/model", "--name", "../x"], 2, "cannot be a model name"),
        (["release", "owner/model", "--name", "x", "--recipe", "fp8"], 2, "Unknown recipe"),
        (["fetch", "not a model"], 2, "neither a folder nor a hub id"),
        (["fetch", "./absent"], 1, "no such folder"),
        (["eval", "http://127.0.0.1:9", "--dataset", "word-problems"], 1, "did not answer"),
        (["eval", "m@x", "--dataset", "gsm9k"], 1, "neither a file nor one of"),
        (["list", "--store", "gs://bucket"], 2, "s3://BUCKET/PREFIX"),
    ],
)
def test_an_expected_failure_is_a_message_and_a_status(arguments, status, cause):
    assert cause in cli(*arguments, status=status)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["release", "owner/model"], "--name"), (["list", "--stoer", "x"], "--stoer"), (["lsit"], "lsit")],
)
def test_a_command_line_that_does_not_parse_still_gives_a_document(arguments, cause):
    assert cause in cli(*arguments, "--json", status=2)["error"]


def test_a_prefect_server_that_is_down_is_explained(monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", "http://127.0.0.1:9/api")
    monkeypatch.setenv("PREFECT_CLIENT_MAX_RETRIES", "0")
    assert "PREFECT_API_URL" in cli("release", "owner/model", "--name", "m", "--json", status=1)["error"]
