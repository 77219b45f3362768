"""What `release --dry-run` says and refuses. The tests of flows check what it finds after real releases."""

import json
from types import SimpleNamespace

import pytest
from typer.main import get_command

from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.checkpoint.verify import manifest_for
from nibbleflow.cli.main import app
from nibbleflow.errors import NibbleflowError
from nibbleflow.quantize.calibration import load_calibration
from nibbleflow.quantize.options import Recipe
from nibbleflow.quantize.run import quantize
from nibbleflow.registry.promotion import promote
from nibbleflow.registry.registry import Registry
from tests.support.adapters import write_adapter
from tests.support.models import copy_of, write_model
from tests.support.questions import sums, write_jsonl

COMMAND = get_command(app).commands["release"]


@pytest.fixture
def dry_run(tmp_path, monkeypatch, capsys):
    """Run the command in this process. It must start no release, and leave the default store unmade."""
    monkeypatch.setenv("NIBBLEFLOW_HOME", str(tmp_path / "home"))
    monkeypatch.delattr("nibbleflow.cli.releasing.run_release")
    questions = write_jsonl(tmp_path / "q.jsonl", sums(0, 6))

    def run(model, *flags):
        usual = ["--name", "m", "--dataset", questions, "--num-shots", 0, "--device", "cpu", "--dry-run"]
        COMMAND.main([str(word) for word in (model, *usual, *flags)], standalone_mode=False)
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in flags else output

    yield run
    assert not (tmp_path / "home/store").exists()


def weight_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def test_a_first_release_from_the_hub(dry_run, hub, tiny, tmp_path):
    hub.publish("owner/m", tiny())
    reserve = write_jsonl(tmp_path / "more.jsonl", sums(3, 10))
    plan = dry_run("owner/m", "--reserve", reserve, "--report", tmp_path / "report.html", "--json")
    size = weight_bytes(tiny())
    assert plan["downloads"] == [
        {"role": "source", "model": "owner/m", "weight_bytes": size, "download_bytes": size}
    ]
    assert {step["action"] for step in plan["steps"]} == {"run"}
    assert plan["reserve"] == {"name": "more.jsonl", "questions": 7}
    data_bytes = sum(path.stat().st_size for path in tmp_path.glob("*.jsonl"))
    (disk,) = plan["disk"]
    assert disk["needed_bytes"] == size + 2 * plan["candidate_bytes"]["candidate gptq"] + data_bytes
    assert not (tmp_path / "report.html").exists()
    with pytest.raises(NibbleflowError, match=r"model\.safetensors: missing"):
        dry_run("owner/m", "--offline")
    assert "model.safetensors" not in hub.downloads


def test_each_suite_is_listed_with_its_scorer_and_margin(dry_run, tiny, tmp_path):
    prompts = write_jsonl(tmp_path / "log.jsonl", [{"prompt": f"Say {n}."} for n in range(3)])
    suites = [
        {"dataset": "word-problems", "name": "sums", "num_shots": 0, "num_questions": 2, "margin": 0},
        {"dataset": str(prompts), "scorer": "none"},
    ]
    plan = dry_run(tiny(), *(f"--suite={json.dumps(suite)}" for suite in suites), "--json")
    assert [
        [entry[key] for key in ("name", "scorer", "questions", "margin")] for entry in plan["question_sets"]
    ] == [
        ["q.jsonl", "number", 6, 3],
        ["sums", "number", 2, 0],
        ["log", "none", 3, None],
    ]


def test_without_labels_the_sources_replies_decide_what_is_reused(dry_run, tiny, tmp_path):
    registry = Registry(str(tmp_path / "store"))
    production = manifest_for(tiny(nvfp4=True))
    registry.push(tiny(nvfp4=True), "m", production)
    promote(registry, "m", production.version, "production", "a test")
    registry.documents("m", "evaluations").write(f"{production.version}/earlier", {})
    flags = ["--scorer", "none", "--candidate", tiny(nvfp4=True), "--store", registry.url, "--json"]
    assert {step["name"]: step["action"] for step in dry_run(tiny(), *flags)["steps"]} == {
        "verify and store candidate": "run",
        "evaluate source": "run",
        "evaluate candidate": "unknown",
    }


def test_an_adapter_on_a_base_in_s3_with_production_there(dry_run, bucket, tiny, tmp_path):
    write_adapter(tmp_path / "adapter", tiny())
    for path in tiny().iterdir():
        bucket.upload_file(str(path), f"base/{path.name}")
    registry = Registry(f"s3://{bucket.name}/store")
    production = manifest_for(tiny(nvfp4=True))
    registry.push(tiny(nvfp4=True), "m", production)
    promote(registry, "m", production.version, "production", "a test")
    before = [(entry.key, entry.e_tag) for entry in bucket.objects.all()]
    flags = ["--base-model", f"s3://{bucket.name}/base", "--store", registry.url, "--json"]
    plan = dry_run(tmp_path / "adapter", *flags)
    assert {entry["role"]: entry["download_bytes"] for entry in plan["downloads"]} == {
        "source": sum(path.stat().st_size for path in tiny().iterdir()),
        "production": production.size,
    }
    local, remote = plan["disk"]
    assert "the merged model" in local["purpose"]
    assert (remote["place"], remote["free_bytes"]) == (registry.url, None)
    assert plan["not_checked"] == ["whether the store can be written"]
    assert [(entry.key, entry.e_tag) for entry in bucket.objects.all()] == before
    assert not (tmp_path / "home/checkpoints").exists()


@pytest.mark.parametrize(("family", "exclude"), [("llama", ("*down_proj",)), ("gpt2", ()), ("qwen3_moe", ())])
def test_a_candidate_is_as_large_as_was_estimated(dry_run, tiny, tmp_path, family, exclude):
    flags = [f"--exclude={pattern}" for pattern in exclude]
    plan = dry_run(tiny(family), "--recipe", "max", "--weight-only", *flags, "--json")
    recipe = Recipe("max", exclude, weight_only=True)
    quantize(Snapshot(family, tiny(family)), tmp_path / "out", recipe, load_calibration(None), "cpu")
    assert plan["candidate_bytes"]["candidate max"] == pytest.approx(weight_bytes(tmp_path / "out"), rel=0.04)


def test_the_text_names_the_engines_reason_and_a_shortage(dry_run, tmp_path, monkeypatch):
    model = write_model(tmp_path / "model", hidden_act="relu6")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**9))
    text = dry_run(model, "--no-promote")
    assert "reference on cpu" in text and "relu6" in text
    assert "1.0 GB is free in RAM, which is TOO LITTLE" in text
    assert "m@production is not set, and stays so" in text
    with pytest.raises(NibbleflowError, match="Use --engine reference"):
        dry_run(model, "--engine", "builtin")


def test_it_refuses_what_a_release_does(dry_run, tiny, tmp_path):
    cut = copy_of(tiny(), tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-8])
    for arguments, cause in (
        ([tiny(nvfp4=True)], "is already quantized"),
        ([tiny(), "--max-new-tokens", 1020], "exceed the context length"),
        ([tiny(), "--candidate", tiny(seed=1)], "is not quantized"),
        ([tiny(), "--calibration", tmp_path / "absent.txt"], "no such file"),
        ([tiny(), "--store", tmp_path / "q.jsonl/store"], "The store cannot be written"),
        ([tiny(), "--engine", "vllm", "--engine-python", tmp_path / "absent"], "absent"),
        ([cut], "is not a sound checkpoint"),
    ):
        with pytest.raises(NibbleflowError, match=cause):
            dry_run(*arguments)
