"""A release from a log of prompts and a suite, and the night and the rollout that follow it."""

from pathlib import Path

from nibbleflow.client.launch import EngineProcess
from nibbleflow.evaluate.checks import Check
from nibbleflow.flows.nightly import nightly
from nibbleflow.flows.release import release
from nibbleflow.flows.rollout import rollout
from nibbleflow.lifecycle.next_release import with_next_command
from nibbleflow.lifecycle.options import ReleaseOptions
from tests.evaluate.test_suites import REAL_LOG
from tests.flows.test_proof import options_of
from tests.support.plans import planned_actions
from tests.support.questions import write_jsonl
from tests.support.services import WITH_PREFECT

pytestmark = WITH_PREFECT


def test_a_release_a_night_and_a_rollout_without_labels(prefect, tiny, tmp_path, monkeypatch):
    store = str(tmp_path / "store")
    log = write_jsonl(tmp_path / "log.jsonl", [{"prompt": f"Story {n}"} for n in range(4)])
    colours = tmp_path / "colours.csv"
    colours.write_text("question,answer\nGrass?,green\nSky?,blue\n")
    same_log = tmp_path / "same.jsonl"
    same_log.write_bytes(REAL_LOG.read_bytes())
    suites = [
        {"dataset": str(colours)},
        {"dataset": str(log), "num_questions": 2},
        {"source_log": str(REAL_LOG), "candidate_log": str(same_log), "filter": "letter"},
    ]
    # A random model is chaotic, so only that each check is made can be seen here.
    limits = {"margin": 100, "max_kl": 9, "min_agreement": 0, "max_length_change": 999, "max_truncated": 100}
    limits["max_repeating"] = 100
    outcome = release(
        str(tiny()),
        "m",
        store=store,
        dataset=str(log),
        suite=suites,
        max_new_tokens=4,
        fidelity_texts=3,
        recipe="max",
        device="cpu",
        **limits,
    )
    result = outcome.result
    assert outcome.promoted and result.format_version == 3 and result.candidate.accuracy is None
    assert [check.name for check in result.verdict.checks if check.suite != "log"] == [
        *("KL on replies", "KL on other text", "top-token agreement", "length", "cut-offs", "repetition"),
        *(
            "colours: accuracy against the source",
            "colours: truncation",
            "lm-eval: accuracy against the source",
        ),
    ]
    assert 0 < result.verdict.divergences["replies"].kl.value < result.w4a4.kinds["replies"].kl.value
    assert "Rise in repetition" in Path(outcome.report_url).read_text()
    assert options_of(result.command, monkeypatch) == ReleaseOptions.from_values(result.parameters)

    failed = result.model_copy(update={"verdict": result.verdict.model_copy(update={"outcome": "fail"})})
    failed.verdict.checks = [Check(name="KL on replies", outcome="fail", reason="")]
    assert '"candidate_log": "FILE"' in with_next_command(failed, False).verdict.next_command
    assert set(planned_actions(result.parameters).values()) == {"reuse"}

    for file in (log, colours, same_log):
        file.unlink()
    (night,) = nightly("m", store=store, device="cpu")
    assert night.outcome == "ok" and "no proved loss since the release" in night.reason
    assert night.accuracy is None and night.kl["replies"].value > 0 and "new logs" in night.upstream
    assert night.kl["replies in log"].value > 0 and result.verdict.outcome_of("log: KL on replies") == "pass"

    with EngineProcess(tiny(seed=1, nvfp4=True), "cpu") as engine:
        url = engine.wait_until_ready().url
        assert "those of its release; KL 0.000" in rollout("m@production", [url], store=store)[url]
