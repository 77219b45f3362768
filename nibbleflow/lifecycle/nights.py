"""Finds the earlier nights that a night can be compared with, and judges it against them."""

import logging
from dataclasses import dataclass
from datetime import UTC, datetime

from nibbleflow.client.peers.commands import PEERS
from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate import fidelity
from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.nights import Baseline, Night, NightOutcome, changed_answers, regressions
from nibbleflow.evaluate.regrading import on_shared_questions
from nibbleflow.evaluate.results import Result
from nibbleflow.evaluate.statistics import Estimate
from nibbleflow.evaluate.task import EvalTask
from nibbleflow.lifecycle.night_records import possible_baselines, read_nights
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.lifecycle.stored_evaluations import require_evaluation
from nibbleflow.registry.documents import DamagedRecordError, content_key
from nibbleflow.registry.registry import NIGHT_ANSWERS, Registry

log = logging.getLogger(__name__)
MIN_COVERAGE = 0.5  # of a baseline's questions, for a night that finds no loss to end an alarm


@dataclass(frozen=True)
class History:
    """What the earlier nights of an alias mean for tonight."""

    baselines: list[Baseline]  # the newest first
    last_night: Night | None  # the last on which the model was evaluated
    num_unreadable: int  # records of nights


def read_history(
    options: ReleaseOptions, task: EvalTask, tonight: Evaluation, release: Result | None, accept: bool
) -> History:
    """Find the last good night, and the first since a loss was accepted, so that small losses cannot add up.

    Where no night shares a question with tonight, the release is the baseline if it does.
    """
    records = read_nights(Registry(options.store), options.name)
    nights = {key: night for key, night in records.items() if night and night.alias == options.alias}
    baselines = _night_baselines(options, task, tonight, possible_baselines(nights), accept)
    if not baselines and release:
        kl = {kind: divergence.kl for kind, divergence in release.verdict.divergences.items()}
        for name, suite in release.verdict.suites.items():
            kl |= {f"{kind} in {name}": divergence.kl for kind, divergence in suite.divergences.items()}
        if baseline := _baseline("the release", release.version, task, tonight, release.candidate, kl):
            baselines = [baseline]
    evaluated = [night for night in nights.values() if night.was_evaluated]
    return History(baselines, evaluated[-1] if evaluated else None, list(records.values()).count(None))


def judge_night(
    options: ReleaseOptions,
    task: EvalTask,
    version: str,
    tonight: Evaluation,
    source: Evaluation | None,
    history: History,
    accept: bool,
) -> Night:
    """Look for proved losses in tonight's evaluation. `accept` makes it the new normal whatever they are."""
    baselines = history.baselines
    measured = fidelity.measure_fidelity(source.probe if source else None, tonight.probe, options.confidence)
    divergences = measured.kinds | _suite_divergences(source, tonight, options.confidence)
    losses = regressions(version, divergences, baselines, options, options.suite_margins) or _standing_loss(
        version, history
    )
    outcome: NightOutcome = "regression" if losses else "ok"
    if losses:
        findings = list(dict.fromkeys(losses))
    elif baselines:
        labels = dict.fromkeys(baseline.label for baseline in baselines)
        findings = [f"no proved loss since {' or '.join(labels)}"]
    else:
        findings = ["the first of its kind"]
    findings += dict.fromkeys(_describe_overlaps(tonight, baselines))
    if tonight.deterministic and (changes := changed_answers(version, baselines)):
        findings.append(changes)
    if history.num_unreadable:
        findings.append(f"{history.num_unreadable} record(s) of earlier nights cannot be read")
    reason = "; ".join(findings)
    why_no_kl = measured.unmeasured_reason if source else "it could not be evaluated"
    if why_no_kl and task.texts:
        reason += f" (no KL from the source: {why_no_kl})"
    return Night(
        time=datetime.now(UTC),
        name=options.name,
        alias=options.alias,
        version=version,
        outcome="accepted" if accept else outcome,
        reason=reason,
        conditions=_conditions(options, task),
        accuracy=tonight.estimate if tonight.has_labels else None,
        kl={kind: divergence.kl for kind, divergence in divergences.items()},
        speed=round(tonight.speed, 1),
        margin=options.margin,
        max_kl=options.max_kl,
        baseline_accuracy=_best_accuracy(tonight, baselines),
    )


def _suite_divergences(
    source: Evaluation | None, tonight: Evaluation, confidence: float
) -> dict[str, fidelity.Divergence]:
    """Measure KL from the source in the suites that have no labels."""
    divergences: dict[str, fidelity.Divergence] = {}
    for name, suite in source.suites.items() if source else ():
        measured = fidelity.measure_fidelity(suite.probe, tonight.suites[name].probe, confidence)
        divergences |= {f"{kind} in {name}": divergence for kind, divergence in measured.kinds.items()}
    return divergences


def _night_baselines(
    options: ReleaseOptions, task: EvalTask, tonight: Evaluation, nights: dict[str, Night], accept: bool
) -> list[Baseline]:
    """Choose the newest and oldest of the nights that share questions, and those that share all."""
    answers = Registry(options.store).documents(options.name, NIGHT_ANSWERS)
    conditions = _conditions(options, task)
    baselines: list[Baseline] = []
    oldest: list[Baseline] = []
    for key, night in reversed(nights.items()):
        try:
            earlier = require_evaluation(answers, key)
        except DamagedRecordError as error:
            if not accept:
                raise NibbleflowError(
                    f"{error} Tonight would have been compared with it. Restore it, or run "
                    f"`nibbleflow nightly {options.name} --accept` to make that night the new first one."
                ) from None
            log.warning("%s It is passed over.", error)
            continue
        is_same = night.conditions == conditions
        if not (is_same or _series(earlier) == _series(tonight)):
            continue
        label = f"the {night.time:%Y-%m-%d} run"
        baseline = _baseline(label, night.version, task, tonight, earlier, night.kl)
        if not baseline:
            continue
        if is_same or not baselines:
            baselines.append(baseline)
            oldest = []
        else:
            oldest = [baseline]
        if night.outcome == "accepted":
            break
    return baselines + oldest


def _baseline(
    label: str,
    version: str | None,
    task: EvalTask,
    tonight: Evaluation,
    earlier: Evaluation,
    kl: dict[str, Estimate],
) -> Baseline | None:
    shared = on_shared_questions(task, tonight, earlier)
    return Baseline(label, version, shared, kl) if shared else None


def _standing_loss(version: str, history: History) -> list[str]:
    """Keep up an alarm that tonight cannot clear, because it asked other things or asked them otherwise."""
    last = history.last_night
    if not (last and last.outcome == "regression" and last.version == version):
        return []
    if any(baseline.shared.coverage >= MIN_COVERAGE for baseline in history.baselines):
        return []
    return [
        f"the regression of {last.time:%Y-%m-%d} stands, because tonight shares too few questions with "
        "a good night. Ask as before, or end the alarm with --accept"
    ]


def _describe_overlaps(tonight: Evaluation, baselines: list[Baseline]) -> list[str]:
    return [
        f"compared with {baseline.label} on the {baseline.shared.current.total // tonight.protocol.trials} "
        "shared questions"
        for baseline in baselines
        if baseline.shared.coverage < 1 or baseline.shared.current.total < tonight.total
    ]


def _best_accuracy(tonight: Evaluation, baselines: list[Baseline]) -> float | None:
    """Return the highest accuracy among the baselines that were asked all of tonight's questions."""
    earlier = [baseline.shared.earlier for baseline in baselines]
    accuracies = [evaluation.accuracy for evaluation in earlier if evaluation.total == tonight.total]
    return max((accuracy for accuracy in accuracies if accuracy is not None), default=None)


def _series(evaluation: Evaluation) -> tuple[str | None, bool]:
    """Return what nights must share to be compared. An engine's upgrade is watched, so it is no part."""
    peer = evaluation.server_kind if evaluation.server_kind in PEERS else None
    return peer, evaluation.emulate_w4a4


def _conditions(options: ReleaseOptions, task: EvalTask) -> str:
    """Hash what nights share if they ask the same questions in the same way, within one series."""
    conditions = [task.conditions, task.texts, options.emulate_w4a4]
    if options.launches_peer:
        conditions.append(options.engine)
    return content_key(*conditions)
