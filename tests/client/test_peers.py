"""Launching SGLang and vLLM, played by stand-ins."""

import json
import shutil
import sys

import pytest

from nibbleflow.checkpoint.verify import manifest_for
from nibbleflow.client.launchers import launcher_for
from nibbleflow.client.server_log import ServerLog
from nibbleflow.errors import CheckpointError, NibbleflowError, UsageError
from nibbleflow.evaluate import run
from nibbleflow.evaluate.fidelity import measure_fidelity
from nibbleflow.evaluate.launched import evaluate_launched
from nibbleflow.evaluate.options import TaskOptions
from nibbleflow.evaluate.task import load_task
from nibbleflow.options.common import HubOptions, LaunchOptions
from tests.support.peers import StandIn
from tests.support.questions import sums, write_jsonl
from tests.support.services import cli, eventually, running

TITLES = {"sglang": "SGLang 0.5.17", "vllm": "vLLM 0.26.0"}


@pytest.fixture(params=TITLES)
def peer(request, tmp_path):
    stand_in = StandIn(tmp_path, request.param, ["NVIDIA B200"] * 2)
    yield stand_in
    assert not stand_in.survivors


@pytest.fixture
def dataset(tmp_path):
    return str(write_jsonl(tmp_path / "q.jsonl", sums(0, 4)))


@pytest.fixture
def evaluate_on(dataset, tiny, monkeypatch):
    monkeypatch.setattr(run, "RETRY_SECONDS", (0, 0, 0))
    task = load_task(TaskOptions(dataset=dataset, num_shots=0, fidelity_texts=2), HubOptions())

    def evaluate_on(peer, folder=None, **options):
        folder = folder or tiny()
        launcher = launcher_for(LaunchOptions(**peer.options(**options)))
        with launcher.start(folder, launcher.flags(folder)) as process:
            process.wait_until_ready()
            return evaluate_launched(process, task, "m")

    return evaluate_on


def test_a_peer_is_launched_apart_and_named_in_the_result(peer, evaluate_on, tiny, monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    monkeypatch.chdir(pytestconfig.rootpath)
    monkeypatch.setenv("VLLM_API_KEY", "would lock the evaluation out")
    monkeypatch.setenv("NIBBLEFLOW_ADMIN_API_KEY", "meant for another server")
    result = evaluate_on(peer, tp_size=2, engine_arg=["--dtype", "a b"])
    assert result.engine == f"{TITLES[peer.package]}; 2 x NVIDIA B200; --dtype 'a b'"
    assert (result.correct, result.weight_version) == (4, manifest_for(tiny()).weight_version)
    assert len(measure_fidelity(result.probe, result.probe, 0.95).kinds) == 2
    (launch,) = peer.launches
    assert (launch["model"], launch["host"]) == (str(tiny()), "127.0.0.1")
    assert (launch["tp_size"], launch["dtype"]) == (2, "a b")
    assert not launch["sees_nibbleflow"]
    assert not {"VLLM_API_KEY", "NIBBLEFLOW_ADMIN_API_KEY"}.intersection(launch["keys"])


@pytest.mark.parametrize("moment", ["start", "question", "logprobs"])
def test_the_cause_of_its_death_reaches_the_user(peer, evaluate_on, moment):
    what = "did not start" if moment == "start" else "failed in mid-run"
    with pytest.raises(NibbleflowError, match=f"^{TITLES[peer.package]} {what}:\ntorch.OutOfMemoryError"):
        evaluate_on(peer, engine_arg=[f"--fail-at={moment}"])


def test_an_argument_that_it_does_not_know_is_named(peer, evaluate_on):
    with pytest.raises(NibbleflowError, match=r"start:\n\S+ error: unrecognized arguments: --misspelt"):
        evaluate_on(peer, engine_arg=["--misspelt"])


def test_an_error_keeps_its_explanation_and_is_told_once():
    log = ServerLog()
    for rank in range(2):
        log.add(f"[rank{rank}]: pydantic_core.ValidationError: 1 validation error for ModelConfig")
        log.add("(APIServer pid=9)   Value error, no such quantization")
        log.add("(APIServer pid=9) WARNING 12-26 10:00:00 [a.py:1] ImportError: harmless")
    assert log.errors.splitlines() == [
        "pydantic_core.ValidationError: 1 validation error for ModelConfig",
        "  Value error, no such quantization",
    ]


@pytest.mark.parametrize(
    ("pretence", "cause"),
    [({"model": "/other"}, "serves /other"), ({"served_model_name": "x"}, "Another server")],
)
def test_it_must_serve_the_folder_that_it_was_given(peer, evaluate_on, pretence, cause):
    with pytest.raises(NibbleflowError, match=cause):
        evaluate_on(peer, engine_arg=["--pretend", json.dumps(pretence)])


def test_a_damaged_folder_is_refused_since_the_peer_would_load_it(peer, evaluate_on, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "damaged")
    (folder / "nibbleflow.json").write_bytes(manifest_for(folder).to_bytes())
    shard = next(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    with pytest.raises(CheckpointError, match="differs from the hash"):
        evaluate_on(peer, folder)
    assert not peer.launches


def test_none_of_its_processes_outlives_a_killed_parent(tiny, tmp_path):
    peer = StandIn(tmp_path, "sglang")
    script = f"""
import pathlib, time
from nibbleflow.client.launchers import LaunchOptions, launcher_for
process = launcher_for(LaunchOptions(**{peer.options()!r})).start(pathlib.Path({str(tiny())!r}), [])
time.sleep(600)
"""
    with running([sys.executable, "-c", script], tmp_path / "log") as parent:
        eventually(lambda: peer.launches)
        assert len(peer.survivors) == 2
        parent.kill()
        eventually(lambda: not peer.survivors, 20)


def test_all_that_decides_the_answers_is_in_the_identity(tmp_path):
    peer = StandIn(tmp_path, "vllm", ["H100"] * 2)

    def identity(**options):
        launcher = launcher_for(LaunchOptions(**options))
        launcher.check()
        return launcher.identity()

    changes = [{}, {"tp_size": 2}, {"engine_arg": ["--dtype=half"]}, {"device": "cpu"}]
    identities = [identity(**peer.options(**change)) for change in changes]
    assert identity(**peer.options()) == identities[0]
    for version, gpu in (("0.27.0", "H100"), ("0.26.0", "B200")):
        peer.install(version, [gpu])
        identities.append(identity(**peer.options()))
    identities += [identity(engine=engine) for engine in ("auto", "builtin", "reference")]
    assert len(set(identities)) == len(identities)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"engine": "auto"}, "--engine-python is for --engine sglang or vllm"),
        ({"engine": "reference", "engine_python": None, "engine_arg": ["-x"]}, "--engine-arg is for"),
        ({"emulate_w4a4": True}, "--emulate-w4a4 is for nibbleflow's own"),
        ({"engine_arg": ["--model_path=x"]}, "--model_path: nibbleflow names the model"),
        ({"engine_arg": ["--hos", "x"]}, "--hos: the server listens on a loopback port"),
        ({"engine_arg": ["-tp", "2"]}, "give --tp to nibbleflow"),
        ({"engine_arg": ["--api-key=s3cret"]}, "be --api-key: the server is private"),
        ({"engine_arg": ["--load-format", "dummy"]}, "would be random"),
        ({"engine_arg": ["--delete-ckpt"]}, "would delete the checkpoint"),
        ({"engine": "vllm"}, "has no package vllm"),
        ({"engine_python": "/no/such/python"}, "not a program"),
        ({"engine_python": "true"}, "did not answer as a Python"),
        ({"tp_size": 2}, "SGLang sees 1"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, options, cause):
    peer = StandIn(tmp_path, "sglang", ["H100"])
    with pytest.raises(UsageError, match=cause):
        launcher_for(LaunchOptions(**peer.options(**options))).check()


@pytest.mark.parametrize(("engine", "expected"), [("auto", True), ("builtin", True), ("reference", False)])
def test_only_the_built_in_engine_is_made_deterministic(tiny, tmp_path, engine, expected):
    launcher = launcher_for(LaunchOptions(engine=engine, device="cpu"), deterministic=True)
    flags = launcher.flags(tiny())
    assert f"--engine={engine}" in flags
    assert ("--enable-deterministic-inference" in flags) == expected
    if engine == "auto":
        (tmp_path / "config.json").write_text('{"model_type": "olmo2"}')
        assert "--enable-deterministic-inference" not in launcher.flags(tmp_path)


def test_the_command_launches_a_peer_but_checks_it_before_any_download(tiny, dataset, tmp_path, hub):
    peer = StandIn(tmp_path, "vllm")
    flags = ["--dataset", dataset, "--num-shots", 0, "--engine-python", peer.python]
    result = cli("eval", tiny(), *flags, "--engine", "vllm", "--engine-arg=--dtype=half", "--json")
    assert (result["engine"], result["correct"]) == ("vLLM 0.26.0; 1 x cpu; --dtype=half", 4)
    assert "no package sglang" in cli("eval", "owner/absent", *flags, "--engine", "sglang", status=2)
    assert not peer.survivors
