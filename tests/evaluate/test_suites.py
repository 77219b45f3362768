"""Several suites in one verdict, and lm-eval's sample logs as one of them."""

import json
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest
from typer.testing import CliRunner

from nibbleflow.cli.main import app
from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.evaluate.advice import more_evidence
from nibbleflow.evaluate.comparison import EvaluationPair
from nibbleflow.evaluate.gate import judge
from nibbleflow.evaluate.lm_eval_logs import load_logged_suites, with_logged_suites
from nibbleflow.evaluate.nights import Baseline, regressions
from nibbleflow.evaluate.options import GateOptions, TaskOptions
from nibbleflow.evaluate.regrading import on_shared_questions
from nibbleflow.evaluate.report import Heading, report_page
from nibbleflow.evaluate.results import Judgement
from nibbleflow.evaluate.run import evaluate
from nibbleflow.evaluate.servers import ModelServer
from nibbleflow.evaluate.task import load_task
from nibbleflow.options.common import HubOptions
from tests.support.questions import sums, write_jsonl
from tests.support.scripted import Script, knowing, serving

# The first documents of a run of lm-eval 0.4.13 on model-written questions, with two filters.
REAL_LOG = Path(__file__).with_name("fixtures") / "samples_general_choice_2026-12-29T08-00-00.jsonl"
NAME = "<b>sums</b>"


def answers(options, known):
    with serving(Script(knowing(known))) as url, ModelServer(url) as server:
        return evaluate(server, load_task(options, HubOptions()))


@pytest.fixture
def with_suite(tmp_path):
    """Return options whose own questions are those below 200, with the next 200 as a suite."""

    def build(**suite):
        main = write_jsonl(tmp_path / "main.jsonl", sums(0, 200))
        more = write_jsonl(tmp_path / "more.jsonl", sums(200, 200))
        suite = {"dataset": str(more), "num_shots": 0, "name": NAME} | suite
        return TaskOptions(dataset=str(main), num_shots=0, fidelity_texts=0, suite=[suite])

    return build


@pytest.mark.parametrize(
    ("known", "settings", "outcome"),
    [(400, {}, "pass"), (370, {}, "fail"), (370, {"margin": 25}, "pass"), (397, {}, "inconclusive")],
)
def test_a_suite_has_its_own_check_and_margin(with_suite, known, settings, outcome):
    options = with_suite(**settings)
    source = answers(options, range(400))
    candidate = answers(options, range(known))
    verdict = judge(
        candidate, {"the source": source}, GateOptions(), False, suite_margins=options.suite_margins
    )
    assert verdict.outcome == verdict.outcome_of(f"{NAME}: accuracy against the source") == outcome
    assert verdict.outcome_of("accuracy against the source") == "pass" and NAME in verdict.reason
    assert not verdict.undecided_references  # a reserve cannot help a suite

    advice = more_evidence(verdict, candidate, options, None)
    assert (advice.changes["suite"][0]["dataset"] == "FILE") if outcome == "inconclusive" else not advice
    judgement = Judgement(verdict=verdict, source=source, candidate=candidate)
    page = report_page(judgement, Heading("t", datetime(2026, 1, 2, tzinfo=UTC), "nibbleflow <x>"), [])
    assert NAME not in page and f"Lost: {400 - known}" in page
    assert "2026-01-02" in page and "nibbleflow &lt;x&gt;" in page
    assert "answers" not in judgement.brief()["candidate"]["suites"][NAME]


def test_a_night_that_loses_only_in_a_suite_is_a_regression(with_suite):
    options = with_suite()
    task = load_task(options, HubOptions())
    shared = on_shared_questions(task, answers(options, range(370)), answers(options, range(400)))
    baselines = [Baseline("the release", "v", shared, {})]
    (loss,) = regressions("v", {}, baselines, GateOptions(), {})
    assert loss.startswith(f"in {NAME}, accuracy is 15.0 points below")
    assert not regressions("v", {}, baselines, GateOptions(), {NAME: 25})


def test_evaluations_with_other_suites_are_not_compared(with_suite):
    sides = [answers(with_suite(num_questions=count), ()) for count in (5, 6)]
    with pytest.raises(NibbleflowError, match="differ in questions and shots of the suite"):
        judge(sides[0], {"the source": sides[1]}, GateOptions())


@pytest.mark.parametrize(
    ("suites", "cause"),
    [
        ([{"dataset": "a.csv", "scoer": "exact"}], "In suite 1: .* Did you mean scorer"),
        ([{"dataset": "a.csv", "margin": "5"}], "margin cannot be '5'"),
        ([{"scorer": "exact"}], "needs a `dataset`"),
        ([{"source_log": "a.jsonl"}], "need both"),
        ([{"source_log": "a", "candidate_log": "b", "num_shots": 1}], "leave out num_shots"),
        ([{"dataset": "x/a.csv"}, {"dataset": "y/a.csv"}], "Two suites are called 'a'"),
    ],
)
def test_a_suite_that_cannot_be_meant_is_a_usage_error(suites, cause):
    with pytest.raises(UsageError, match=cause):
        TaskOptions(suite=suites)


def logged(tmp_path, change, **settings):
    """Return options with the real log for the source, and a changed copy of it for the candidate."""
    rows = change([json.loads(line) for line in REAL_LOG.read_text().splitlines()])
    logs = {
        "source_log": str(REAL_LOG),
        "candidate_log": str(write_jsonl(tmp_path / "candidate.jsonl", rows)),
    }
    return TaskOptions(suite=[logs | {"filter": "letter"} | settings])


def test_logs_are_paired_by_document_and_judged_against_the_source(tmp_path, with_suite):
    options = logged(tmp_path, lambda rows: [row | {"exact_match": 0.0} for row in reversed(rows)])
    own = answers(with_suite(), range(400))
    source, candidate = with_logged_suites(EvaluationPair(own, own), options)
    rows = [json.loads(line) for line in REAL_LOG.read_text().splitlines()]
    scores = [bool(row["exact_match"]) for row in rows if row["filter"] == "letter"]
    assert [answer.correct for answer in source.suites["lm-eval"].answers] == scores and any(scores)
    assert source.suites["lm-eval"].describe_task() == "lm-eval's general_choice, metric exact_match"

    verdict = judge(candidate, {"the source": source, "production": own}, GateOptions(), False)
    (comparison,) = verdict.suites["lm-eval"].comparisons.values()
    assert (comparison.lost, comparison.gained) == (sum(scores), 0) and verdict.outcome != "pass"
    assert "cannot check which weights" in verdict.warning


@pytest.mark.parametrize(
    ("change", "settings", "cause"),
    [
        (lambda rows: rows, {"filter": None}, "has the filters letter, whole. Name one"),
        (lambda rows: rows, {"metric": "acc"}, "has the metrics exact_match. Name one"),
        (lambda rows: rows[1:], {}, "line 1: the other log lacks this document"),
        (lambda rows: rows + rows, {}, "this doc_id was there before"),
        (lambda rows: [rows[0] | {"prompt_hash": "0"}, *rows[1:]], {}, "line 1: the prompt differs"),
        (lambda rows: [rows[0] | {"exact_match": 0.5}, *rows[1:]], {}, "line 1: exact_match is 0.5"),
        (lambda rows: [{"results": {}}], {}, "line 1: not a sample of lm-eval's"),
    ],
)
def test_logs_that_cannot_be_paired_are_refused(tmp_path, change, settings, cause):
    with pytest.raises(NibbleflowError, match=cause):
        load_logged_suites(logged(tmp_path, change, **settings))


def test_where_all_is_undecided_the_advice_is_to_ask_more(with_suite):
    options = replace(with_suite(), num_questions=20)
    side = answers(options, range(400))
    verdict = judge(side, {"the source": side}, GateOptions(), False)
    assert verdict.suites[NAME].outcome == "inconclusive"
    assert more_evidence(verdict, side, options, None).changes["num_questions"] > 100


def test_compare_with_saved_files(with_suite, tmp_path, monkeypatch):
    monkeypatch.setattr("nibbleflow.cli.main.log_to_stderr", lambda: None)

    def compare(*sides, flags=()):
        for name, side in zip("ab", sides, strict=True):
            (tmp_path / f"{name}.json").write_text(side.model_dump_json())
        return CliRunner().invoke(
            app, ["compare", f"{tmp_path}/a.json", f"{tmp_path}/b.json", "--fidelity-texts=0", *flags]
        )

    sides = [answers(with_suite(), range(known)) for known in (400, 300)]
    failed = compare(*sides)
    assert failed.exit_code == 1 and '"dataset": "more.jsonl"' in failed.output
    assert "have their suites already" in str(compare(*sides, flags=["--suite=x.csv"]).exception)
    unlabelled = answers(with_suite(scorer="none", protocol="completion", num_questions=2), ())
    assert "B must read A's replies" in str(compare(unlabelled, unlabelled).exception)
