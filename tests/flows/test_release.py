"""The whole flow, with real engines, a real Prefect server and S3 on loopback."""

import json
from pathlib import Path

import pytest

from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.cli import demo
from nibbleflow.registry.promotion import promote
from nibbleflow.registry.registry import Registry
from tests.support.models import VOCABULARY, copy_of, editing_tensors, write_model
from tests.support.plans import planned_actions
from tests.support.questions import publish_questions, sums, write_jsonl
from tests.support.services import WITH_PREFECT, cli

pytestmark = WITH_PREFECT
SHORT = ["--num-shots", 2, "--max-new-tokens", 4, "--device", "cpu"]


def test_two_releases_from_the_hub_into_s3(prefect, hub, bucket, tiny, tmp_path):
    publish_questions(hub, "openai/gsm8k", tmp_path / "gsm8k", train=sums(50, 4), test=sums(0, 6))
    store = f"s3://{bucket.name}/team"
    releases = []
    flags = ["--name", "Moe.v1", "--store", store, "--margin", 100, "--max-kl", 1, *SHORT, "--json"]
    flags.append("--weight-only")  # spares an engine for each candidate's W4A4
    for seed, recipes in ((0, ["--recipe", "search"]), (1, ["--recipe", "max", "--recipe", "gptq"])):
        commit = hub.publish("owner/moe", tiny("qwen3_moe", seed))
        releases.append(cli("release", "owner/moe", *flags, *recipes))
    first, second = releases
    assert first["reload"]["seconds"] is None and "first release" in first["reload"]["cold_start_reason"]
    assert first["misloads"] == ["SGLang 0.5.17 refuses a weight-only export; vLLM 0.26 loads it"]
    assert second["production"] == first["candidate"]  # reused: the times are the same too
    best, other = second["rivals"]
    assert (best["recipe"], best["version"]) == ("gptq", second["version"]) and best["kl"] < other["kl"]
    assert (
        second["reload"]["from_weights"] == Registry(store).resolve("Moe.v1", other["version"]).weight_version
    )
    report = bucket.Object(second["report_url"].split("/", 3)[3]).get()["Body"].read().decode()
    assert "gptq, put forward" in report and "Layer 1: " in report and "Against production" in report
    assert bucket.Object(
        f"team/models/Moe.v1/headlines/{second['version']}/{Path(second['result_url']).name}"
    ).get()
    assert second["commit"] == commit and second["promoted"] and second["candidate"]["total"] == 6

    on_a_new_host = second["parameters"] | {"cache_dir": str(tmp_path / "empty cache")}
    assert set(planned_actions(on_a_new_host).values()) == {"reuse"}
    assert planned_actions(on_a_new_host | {"recipe": "max,search", "max_new_tokens": 5}) == {
        "quantize candidate max": "reuse",
        "quantize candidate search": "run",
        **{
            f"evaluate {role}": "run"
            for role in ("source", "production", "candidate max", "candidate search")
        },
    }

    again = cli("release", "owner/moe", *flags, *recipes, "--no-promote", "--report", tmp_path / "r.html")
    assert not again["promoted"] and second["version"] in (tmp_path / "r.html").read_text()
    assert (
        again["candidate"] == second["candidate"]
        and "evaluated before" in again["reload"]["cold_start_reason"]
    )

    moves = Registry(store).aliases("Moe.v1").history()
    assert [move.version for move in moves] == [first["version"], second["version"]]
    stored = json.loads(bucket.Object(f"team/{moves[1].evidence}").get()["Body"].read())
    assert len(stored["source"]["answers"]) == 6 and "NVFP4" in stored["candidate"]["engine"]
    cli("pull", "Moe.v1@production", tmp_path / "pulled", "--store", store)
    manifest = json.loads((tmp_path / "pulled" / "nibbleflow.json").read_text())
    assert (
        manifest["provenance"]["source_commit"] == commit
        and manifest["results"]["verdict"] == second["verdict"]
    )


def test_a_worse_candidate_is_stored_but_not_promoted(prefect, tiny, tmp_path):
    """The right answers are whatever the source says, and a random model's NVFP4 form says something else."""
    rows = sums(0, 30)
    store = tmp_path / "store"
    source = copy_of(tiny("qwen2"), tmp_path / "source")
    with editing_tensors(source) as tensors:
        digits = load_tokenizer(source).encode("123456789").ids
        tensors["lm_head.weight"][[token not in digits for token in range(VOCABULARY)]] = 0
    flags = [
        "--dataset",
        write_jsonl(tmp_path / "q.jsonl", rows),
        "--num-shots",
        0,
        "--max-new-tokens",
        12,
        "--device",
        "cpu",
    ]
    said = cli("eval", source, *flags, "--json")["answers"]
    write_jsonl(
        tmp_path / "q.jsonl", [{"question": a["question"], "answer": a["given"]} for a in said if a["given"]]
    )
    old = cli("push", tiny(nvfp4=True), "--name", "m", "--store", store, "--json")["version"]
    promote(Registry(str(store)), "m", old, "production", "another architecture")

    (tmp_path / "release.toml").write_text('model = "source"\nname = "m"\nstore = "store"\n')
    files = ["--report", tmp_path / "report.html", "--summary", tmp_path / "summary.md"]
    release = cli("release", "--config", tmp_path / "release.toml", *flags, *files, "--json", status=1)
    assert (tmp_path / "report.html").read_bytes() == Path(release["report_url"]).read_bytes()
    assert (tmp_path / "summary.md").read_text().startswith(f"## Fail: `m@{release['version']}`")
    assert release["promote_command"] is None
    assert (
        release["source"]["accuracy"] == 1
        and release["verdict"]["outcome"] == "fail"
        and not release["promoted"]
    )
    assert release["reload"]["cold_start_reason"].startswith("restart needed")
    assert Registry(str(store)).resolve("m", "production").version == old
    assert cli("verify", release["checkpoint_url"], "--json")["hashes_checked"]


def test_a_failure_is_one_message_and_stores_nothing(prefect, hub, tmp_path):
    flags = ["--name", "m", "--dataset", "word-problems", "--store", tmp_path / "store", "--json"]
    assert "refused model owner/none" in cli("release", "owner/none", *flags, status=1)["error"]
    assert len(hub.requests) == 1 and not (tmp_path / "store").exists()


@pytest.mark.parametrize("has_gsm8k", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_demo_says_which_questions_it_asked(prefect, hub, tmp_path, has_gsm8k):
    hub.publish(demo.MODEL, write_model(tmp_path / "model", max_position_embeddings=2048))
    if has_gsm8k:
        publish_questions(hub, "openai/gsm8k", tmp_path / "gsm8k", train=sums(50, 4), test=sums(0, 30))
    outcome = cli("demo", "--device", "cpu", "--json")
    assert outcome["candidate"]["dataset"] == ("gsm8k" if has_gsm8k else "word-problems")
    assert ("did not serve GSM8K" in outcome["data"]) != has_gsm8k
    assert outcome["reload"]["from_weights"] not in (None, outcome["candidate"]["weight_version"])
