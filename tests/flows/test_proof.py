"""Releases that go on with a reserve, climb to an FP8 share, measure W4A4, and say what to try next."""

import shlex
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

from nibbleflow.checkpoint.verify import manifest_for
from nibbleflow.cli import releasing
from nibbleflow.cli.main import app
from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.evaluate.results import RejectedError
from nibbleflow.evaluate.task import load_task
from nibbleflow.flows import repair
from nibbleflow.flows.release import release
from nibbleflow.lifecycle import first_checks
from nibbleflow.lifecycle.next_release import with_next_command
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.options.common import HubOptions
from nibbleflow.quantize.calibrate import sensitivity
from nibbleflow.registry.registry import Registry
from tests.support.questions import sums, write_jsonl
from tests.support.services import WITH_PREFECT

pytestmark = WITH_PREFECT
KL_LIMIT = 0.0005


class Knowledge:
    """The source knows every even question. A candidate loses and gains some, at fixed intervals."""

    def __init__(self, state, source, lost, gained):
        self.is_source = lambda: state["version"] == source
        self.lost = lost
        self.gained = gained
        self.asked = []

    def __contains__(self, n):
        self.asked.append(n)
        if self.is_source():
            return n % 2 == 0
        return n % self.lost != 0 if n % 2 == 0 else n % self.gained == 1


@pytest.fixture
def run(prefect, scripted_engine, tiny, tmp_path):
    """Release with scripted engines, and return the outcome and the questions that were asked."""
    source = manifest_for(tiny()).weight_version
    defaults = {
        "store": str(tmp_path / "a store"),
        "dataset": str(write_jsonl(tmp_path / "q.jsonl", sums(0, 200))),
        "num_shots": 0,
        "fidelity_texts": 0,
        "recipe": "max",
        "weight_only": True,
        "device": "cpu",
    }

    def run(lost, gained, **options):
        scripted_engine["knows"] = Knowledge(scripted_engine, source, lost, gained)
        try:
            outcome = release(str(tiny()), f"m{lost}", **defaults | options)
        except RejectedError as error:
            outcome = error.release
        return outcome, scripted_engine["knows"].asked

    return run


def options_of(command, monkeypatch):
    """Parse a command as the command line does."""
    parsed = []
    monkeypatch.setattr(releasing, "run_release", lambda options: parsed.append(options) or exit())
    CliRunner().invoke(app, shlex.split(command)[1:])
    return parsed[0]


def test_an_inconclusive_check_goes_on_until_it_decides(run, tmp_path):
    reserve = str(write_jsonl(tmp_path / "more.jsonl", sums(200, 3000)))
    outcome, asked = run(lost=20, gained=22, reserve=reserve)
    result = outcome.result
    comparison = result.verdict.comparisons["the source"]
    assert outcome.promoted and [look.questions for look in result.verdict.looks] == [200, 800, 3200]
    assert len(asked) == 2 * (200 + comparison.reserve.questions) == 2 * len(set(asked))
    assert (result.source.total, result.candidate.total) == (200, 200)
    assert comparison.reserve.drop_without.high > 3 >= comparison.drop.high and comparison.confidence > 0.97
    page = Path(outcome.report_url).read_text()
    assert "may have trained on the reserve, more.jsonl" in page and "On q.jsonl alone" in page
    assert run(lost=20, gained=22, reserve=reserve)[1] == []

    outcome, asked = run(lost=2, gained=1000, reserve=reserve)
    assert outcome.result.verdict.outcome == "fail" and max(asked) == 199


def test_what_does_not_pass_ends_with_a_command_that_runs(run, monkeypatch):
    outcome, _ = run(lost=20, gained=22, num_questions=100, exclude=["*.0.mlp.*"])
    label, command = outcome.summary()[-1]
    released = ReleaseOptions.from_values(outcome.result.parameters)
    assert label == "Next" and "too few questions" in outcome.result.verdict.next_reason
    suggested = options_of(command, monkeypatch)
    assert suggested == replace(released, num_questions=suggested.num_questions)
    assert suggested.num_questions > 100 + outcome.result.verdict.more_questions

    assert options_of(run(lost=20, gained=22)[0].result.verdict.next_command, monkeypatch).reserve == "FILE"

    failed = run(lost=4, gained=1000)[0].result
    assert options_of(failed.verdict.next_command, monkeypatch).recipe == "gptq"
    changes = {"recipe": "gptq", "parameters": failed.parameters | {"recipe": "gptq"}}
    for share, larger in ((0, "auto"), (0.1, 0.2), (0.42, 0.6)):
        changes["parameters"]["fp8_share"] = share
        command = with_next_command(failed.model_copy(update=changes), False).verdict.next_command
        assert options_of(command, monkeypatch).fp8_share == larger


def test_a_reserve_that_nobody_asked_for_may_be_missing(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(first_checks, "has_gpu", lambda _: True)
    options = ReleaseOptions(
        model="m", name="m", dataset=str(write_jsonl(tmp_path / "q.jsonl", sums(0, 3))), num_shots=0
    )
    task = replace(load_task(options, HubOptions()), is_gsm8k=True)
    assert first_checks.load_reserve(options, task) is None
    with pytest.raises(NibbleflowError, match="openai/gsm8k"):
        first_checks.load_reserve(replace(options, reserve="gsm8k-train"), task)


@pytest.mark.parametrize("share", ["most", 1, -0.1, "nan"])
def test_a_share_is_auto_or_a_fraction(share):
    with pytest.raises(UsageError, match="fp8_share must be"):
        ReleaseOptions(model="m", name="m", fp8_share=share)


def test_auto_stops_at_the_first_share_that_predicts_a_pass(prefect, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(repair, "FP8_SHARES", (0, 0.01, 0.7, 0.9))
    monkeypatch.setattr(repair, "POINTS_PER_KL", 100 / KL_LIMIT)
    measure_sensitivity = Mock(wraps=sensitivity.measure_sensitivity)
    monkeypatch.setattr("nibbleflow.quantize.run.measure_sensitivity", measure_sensitivity)
    task = {
        "dataset": "word-problems",
        "num_shots": 0,
        "num_questions": 4,
        "max_new_tokens": 4,
        "margin": 100,
    }
    options = {"recipe": "search", "calibration_tokens": 500, "fp8_share": "auto", "device": "cpu"}
    outcome = release(str(tiny("qwen2")), "m", store=str(tmp_path), **task, **options)
    result = outcome.result
    plain, _, mixed = result.repair.steps
    assert measure_sensitivity.call_count == 1
    assert mixed.kl.high <= KL_LIMIT < plain.kl.high and plain.size < mixed.size == result.candidate_bytes
    assert [manifest.version for manifest in Registry(str(tmp_path)).versions("m")] == [result.version]
    assert "Size against KL" in Path(outcome.report_url).read_text()

    assert result.verdict.precision == "W4A16" and "W4A4" in dict(outcome.summary())
    for kind, divergence in result.verdict.divergences.items():
        assert result.w4a4.kinds[kind].kl.value > 1.2 * divergence.kl.value
