"""Releases of adapters, and of candidates that other tools made."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.files.hashing import hash_files
from nibbleflow.flows import remote, stages
from nibbleflow.flows.nightly import nightly
from nibbleflow.flows.release import release
from nibbleflow.lifecycle.exports import describe_candidate, require_candidate
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.lifecycle.records import Source
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.locate import find_model
from nibbleflow.registry.registry import Registry
from tests.flows.test_graph import graph_of, recorded_runs, reference_steps
from tests.support.adapters import write_adapter
from tests.support.models import copy_of, editing_json, editing_tensors, write_model
from tests.support.plans import planned_actions
from tests.support.questions import sums, write_jsonl
from tests.support.services import WITH_PREFECT

pytestmark = WITH_PREFECT
QUICK = {"recipe": "max", "weight_only": True}


@pytest.fixture
def scripted(prefect, scripted_engine, tmp_path):
    """The parameters of a release whose engines are scripted to know every answer."""
    scripted_engine["knows"] = range(20)
    return {
        "store": str(tmp_path / "store"),
        "dataset": str(write_jsonl(tmp_path / "q.jsonl", sums(0, 20))),
        "num_shots": 0,
        "fidelity_texts": 0,
        "margin": 100,
        "device": "cpu",
    }


@pytest.fixture
def other_worker(monkeypatch, tmp_path):
    """Run a deployment's flow in this process, but with a home of its own."""

    def run_here(name, parameters):
        with monkeypatch.context() as patch:
            patch.setenv("NIBBLEFLOW_HOME", str(tmp_path / name))
            getattr(stages, name.partition("/")[0])(**parameters)

    monkeypatch.setattr(remote, "run_to_completion", run_here)


def upstream_news(name, scripted):
    (night,) = nightly(name, store=scripted["store"], device="cpu")
    return night.upstream


def contents(folder):
    return hash_files(folder, [path.name for path in folder.iterdir()])


def test_a_given_candidate(api, scripted, other_worker, hub, tiny, tmp_path):
    candidate = copy_of(tiny(nvfp4=True), tmp_path / "export")
    model_files = contents(candidate)
    (candidate / "README.md").write_text("Not part of the model.")
    before = contents(candidate)
    commit = hub.publish("owner/source", tiny(), branch="v1")
    outcome = release("owner/source", "given", revision="v1", candidate=str(candidate), **scripted)
    manifest = Registry(scripted["store"]).resolve("given", "production")
    assert manifest.files == model_files and contents(candidate) == before
    assert manifest.provenance.source_commit == commit
    assert manifest.provenance.export.producer.startswith("ModelOpt")
    rows = dict(outcome.summary())
    assert "W4A16_NVFP4" in rows and "NVFP4" not in rows and str(candidate) in rows["Candidate"]
    assert "made by ModelOpt" in Path(outcome.report_url).read_text()

    name = "candidate modelopt"
    uploaded = f"upload {name}"
    assert graph_of(recorded_runs(api, "release-given")) == {
        **{
            step: set()
            for step in ("find production", "load questions", "check candidate", "snapshot source")
        },
        "check store": set(),
        "store data files": set(),
        "check questions": {"load questions"},
        "load reserve": {"load questions"},
        f"read format of {name}": {uploaded},
        "snapshot candidate": {"snapshot source"},
        uploaded: {"snapshot candidate"},
        **reference_steps("source", "snapshot source"),
        **reference_steps(name, uploaded),
        f"gate {name}": {"snapshot source", "evaluate source", uploaded, f"evaluate {name}"},
        "store results": {"snapshot source", uploaded, f"gate {name}"},
        "read result": {"store results"},
        f"promote {name}": {"store results", "read result"},
        "finish release": {"store results", "read result", f"promote {name}"},
    }

    hub.publish("owner/export", candidate)  # which has no branch v1
    assert planned_actions(outcome.result.parameters) == {
        "verify and store candidate": "run",
        "evaluate source": "reuse",
        "evaluate production": "reuse",
        "evaluate candidate": "reuse",
    }
    from_hub = outcome.result.parameters | {"candidate": "owner/export"}
    assert planned_actions(from_hub)["evaluate candidate"] == "unknown"
    elsewhere = {"revision": "v1", "evaluate_on": "evaluate/default", **scripted}
    again = release("owner/source", "given", candidate="owner/export", **elsewhere).result
    assert again.version == manifest.version and "evaluated before" in again.reload.cold_start_reason

    hub.publish("owner/source", tiny(seed=1), branch="v1")
    assert "needs a new --candidate" in upstream_news("given", scripted)


def test_a_wrong_candidate_is_refused_before_any_weights_are_downloaded(scripted, hub, tiny, tmp_path):
    deeper = copy_of(tiny(nvfp4=True), tmp_path / "deeper")
    with editing_json(deeper / "config.json") as config:
        config["num_hidden_layers"] = 3
    for source, candidate, cause in (
        (tiny(), tiny(seed=1), "is not quantized"),
        (tiny(), tiny("qwen2", nvfp4=True), "class is Qwen2ForCausalLM, not LlamaForCausalLM"),
        (tiny(), deeper, "num_hidden_layers is 3, not 2"),
        (tiny(nvfp4=True), tiny(nvfp4=True), "owner/source is already quantized"),
    ):
        hub.publish("owner/source", source)
        hub.publish("owner/export", candidate)
        with pytest.raises(NibbleflowError, match=cause):
            release("owner/source", "m", candidate="owner/export", **scripted)
    assert set(hub.downloads) == {"config.json", "hf_quant_config.json"}


def test_quantization_options_are_refused_with_a_candidate():
    with pytest.raises(UsageError, match="leave out --recipe, --weight-only, --quantize-on"):
        ReleaseOptions(model="a/b", name="m", candidate="a/c", quantize_on="quantize/default", **QUICK)


@pytest.mark.parametrize(
    ("export", "producer", "algorithm"),
    [
        ("llama/modelopt", "ModelOpt 0.", "NVFP4"),
        ("llama/llmcompressor", "compressed-tensors 0.", "NVFP4"),
        ("llama/llmcompressor-a16", "compressed-tensors 0.", "W4A16_NVFP4"),
        ("qwen3-moe/modelopt", "ModelOpt 0.", "NVFP4"),
        ("granite-moe/modelopt", "ModelOpt 0.", "NVFP4"),
    ],
)
def test_real_exports_fit_their_sources(export, producer, algorithm, shared):
    folder = shared / "checkpoints" / export
    options = ReleaseOptions(model=str(folder.with_name("bf16")), name="m", candidate=str(folder))
    source, candidate = (
        find_model(model, None, HubOptions()) for model in (options.model, options.candidate)
    )
    require_candidate(options, source.read_configuration(), candidate.read_configuration())
    record = Source(
        model=options.model, commit=None, version="", weight_version="", size=0, folder=options.model
    )
    described = describe_candidate(candidate.fetch(), record).manifest.provenance.export
    assert described.producer.startswith(producer) and described.format == algorithm
    if algorithm != "NVFP4":
        with pytest.raises(NibbleflowError, match="no scales for --emulate-w4a4"):
            emulating = replace(options, emulate_w4a4=True)
            require_candidate(emulating, source.read_configuration(), candidate.read_configuration())


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("chat_template.jinja", "", "chat template .* it is empty"),
        ("generation_config.json", "{}", "stop token 7"),
    ],
)
def test_a_candidate_that_has_lost_its_template_or_a_stop_token_is_refused(
    tiny, tmp_path, name, content, cause
):
    folders = [copy_of(tiny(nvfp4=packed), tmp_path / str(packed)) for packed in (False, True)]
    for folder in folders:
        (folder / "generation_config.json").write_text('{"eos_token_id": 7}')
    source = Source(model="source", commit=None, version="v", weight_version="w", size=1, folder=folders[0])
    assert (
        describe_candidate(Snapshot("export", folders[1]), source).manifest.provenance.export.warnings == []
    )
    (folders[1] / name).write_text(content)
    with pytest.raises(NibbleflowError, match=cause):
        describe_candidate(Snapshot("export", folders[1]), source)


def test_a_candidate_with_bad_values_is_not_stored(scripted, tiny, tmp_path):
    with editing_tensors(candidate := copy_of(tiny(nvfp4=True), tmp_path / "export")) as tensors:
        tensors["model.norm.weight"][0] = float("nan")
    with pytest.raises(NibbleflowError, match=r"model\.norm\.weight"):
        release(str(tiny()), "m", candidate=str(candidate), **scripted)
    assert [path.name for path in Path(scripted["store"], "models/m").iterdir()] == ["inputs"]


@pytest.mark.slow
def test_a_real_export_on_a_real_engine(prefect, shared, bucket):
    folder = shared / "checkpoints/llama"
    task = {"dataset": "word-problems", "num_shots": 0, "num_questions": 2, "max_new_tokens": 4}
    where = {"store": f"s3://{bucket.name}/team", "device": "cpu", "margin": 100, "max_kl": 100}
    first = release(str(folder / "bf16"), "m", candidate=str(folder / "llmcompressor"), **task, **where)
    assert first.promoted and 0 < first.result.verdict.kl < 1
    second = release(str(folder / "bf16"), "n", candidate="m@production", **task, **where)
    assert second.result.version == first.result.version


def test_an_adapter_on_two_workers_and_at_night(scripted, other_worker, hub, tiny, tmp_path):
    adapter = tmp_path / "adapter"
    write_adapter(adapter, tiny())
    with editing_json(adapter / "adapter_config.json") as config:
        config["base_model_name_or_path"] = "owner/base"
    base_commit = hub.publish("owner/base", tiny())
    commit = hub.publish("owner/adapter", adapter)
    outcome = release("owner/adapter", "m", evaluate_on="evaluate/default", **QUICK, **scripted)
    lineage = outcome.result.lineage
    assert (lineage.adapter.commit, lineage.base.commit) == (commit, base_commit)
    assert (
        json.loads(Path(outcome.checkpoint_url, "nibbleflow.json").read_text())["provenance"]["lineage"]
        == lineage.model_dump()
    )
    assert f"owner/base at {base_commit[:12]}" in Path(outcome.report_url).read_text()
    assert upstream_news("m", scripted) is None
    here = outcome.result.parameters | {"evaluate_on": None, "cache_dir": str(tmp_path / "empty cache")}
    assert set(planned_actions(here).values()) == {"reuse"}
    hub.publish("owner/base", tiny(seed=1))
    assert planned_actions(here)["quantize candidate max"] == "unknown"
    assert upstream_news("m", scripted).startswith("released")


def test_an_adapter_on_a_local_base_is_shared_merged(scripted, other_worker, hub, tmp_path):
    base = write_model(tmp_path / "base")
    write_adapter(tmp_path / "adapter", base)
    hub.publish("owner/adapter", tmp_path / "adapter", branch="v1")
    named = {"revision": "v1", "base_model": str(base), "quantize_on": "quantize/default"}
    result = release("owner/adapter", "m", **named, **QUICK, **scripted).result
    assert result.model.startswith("m.source@") and result.lineage.base.model == str(base)
    assert result.parameters.items() >= (named | {"model": "owner/adapter"} | scripted).items()
    assert planned_actions(result.parameters)["evaluate source"] == "reuse"
    Path(scripted["dataset"]).unlink()
    assert upstream_news("m", scripted) is None


def test_the_command_that_repeats_a_release_names_the_trainers_step(scripted, tiny, tmp_path):
    step = copy_of(tiny(), tmp_path / "run" / "checkpoint-50")
    (step / "trainer_state.json").write_text("{}")
    result = release(str(step.parent), "m", **QUICK, **scripted).result
    assert str(step) in result.command.split()
    assert result.parameters["model"] == str(step.parent)  # so that a nightly run finds later steps
