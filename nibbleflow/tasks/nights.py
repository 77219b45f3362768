"""Evaluating production again, and keeping the record of nights."""

import logging
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate import fidelity
from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.nights import Baseline, Night, NightOutcome, changed_answers, regressions, trend_page
from nibbleflow.evaluate.results import Result
from nibbleflow.evaluate.task import EvalTask
from nibbleflow.registry.documents import Documents, content_key
from nibbleflow.registry.registry import PARALLEL_READS, Registry
from nibbleflow.settings import PRODUCTION
from nibbleflow.tasks import evaluation
from nibbleflow.tasks.artifacts import publish_summary
from nibbleflow.tasks.assessment import Bench
from nibbleflow.tasks.engines import Engine
from nibbleflow.tasks.evaluation import Subject
from nibbleflow.tasks.plan import Plan
from nibbleflow.tasks.policy import stage

log = logging.getLogger(__name__)
NIGHTS, ANSWERS, TREND = "nights", "nights/answers", "trend"
NIGHTS_KEPT_IN_VIEW = 366


@stage("list models", retry=True)
def models_with(store: str | None, alias: str) -> list[str]:
    registry = Registry(store)
    if not (names := [name for name in registry.names() if alias in registry.aliases(name).names()]):
        raise NibbleflowError(f"No model in {registry.url} has the alias {alias}. Release one first.")
    return names


def examine(plan: Plan, version: str, release: Result | None, accept: bool) -> tuple[Night, Evaluation]:
    """Production is always asked afresh: what is watched is the whole of serving it."""
    task, subject = evaluation.load_task(plan), Subject.stored(plan, evaluation.resolve(plan, version))
    with Engine(plan) as engine:
        source = _source(plan, Bench(plan, task, engine), release) if task.texts else None
    with Engine(plan, deterministic=True) as engine:  # so that a changed answer is a real change
        engine.serve(subject.fetch())
        tonight = evaluation.evaluate(engine.url, task, subject.label, subject.weight_version)
    kl = fidelity.measure(source.probe if source else None, tonight.probe, plan.confidence)
    no_kl = kl.unmeasured if source else "it could not be evaluated"
    conditions = content_key(task.conditions, task.texts, plan.emulate_w4a4)
    baselines = _baselines(plan, conditions) or _release_as_baseline(release, task)
    found = regressions(version, tonight, kl.kinds, baselines, plan)
    outcome: NightOutcome = "accepted" if accept else "regression" if found else "ok"
    against = " or ".join(baseline.label for baseline in baselines)
    reason = "; ".join(found) or (f"no proved loss since {against}" if baselines else "the first of its kind")
    reason = "; ".join(filter(None, [reason, changed_answers(version, tonight, baselines)]))
    night = Night(
        time=datetime.now(UTC),
        name=plan.name,
        alias=plan.alias,
        version=version,
        outcome=outcome,
        reason=reason + (f" (no KL from the source: {no_kl})" if no_kl and task.texts else ""),
        conditions=conditions,
        accuracy=tonight.estimate,
        kl={kind: divergence.kl for kind, divergence in kl.kinds.items()},
        speed=round(tonight.speed, 1),
    )
    return night, tonight


@stage("record night", retry=True)
def record(store: str | None, night: Night, answers: Evaluation | None) -> Night:
    """A model that is not in the store gets no record there."""
    registry, key = Registry(store), f"{night.time:%Y%m%dT%H%M%S%fZ}"
    if night.name in registry.names():
        nights = registry.documents(night.name, NIGHTS)
        trend = TREND if night.alias == PRODUCTION else f"{TREND}-{night.alias}"
        if answers:
            registry.documents(night.name, ANSWERS).write(key, answers)
        nights.write(key, night := night.model_copy(update={"trend_url": nights.url(f"{trend}.html")}))
        nights.write_page(trend, trend_page(night.name, list(_recent(nights, night.alias).values())))
    publish_summary(f"nightly-{night.name}", None, night.summary())
    return night


def _recent(nights: Documents, alias: str) -> dict[str, Night]:
    names = nights.names()[-NIGHTS_KEPT_IN_VIEW:]
    with ThreadPoolExecutor(PARALLEL_READS) as pool:
        found = zip(names, pool.map(lambda name: nights.recall(name, Night), names), strict=True)
        return {name: night for name, night in found if night and night.alias == alias}


@stage("read history", retry=True)
def _baselines(plan: Plan, conditions: str) -> list[Baseline]:
    """The last good night, and the first since a loss was accepted, so that small losses cannot add up."""
    good: list[tuple[str, Night]] = []
    for key, night in _recent(plan.registry.documents(plan.name, NIGHTS), plan.alias).items():
        if night.accuracy and night.outcome != "regression" and night.conditions == conditions:
            good = [(key, night)] if night.outcome == "accepted" else [*good, (key, night)]
    answers = plan.registry.documents(plan.name, ANSWERS)
    return [
        Baseline(f"the {night.time:%Y-%m-%d} run", night.version, answers.require(key, Evaluation), night.kl)
        for key, night in dict(good[-1:] + good[:1]).items()
    ]


def _release_as_baseline(release: Result | None, task: EvalTask) -> list[Baseline]:
    if not release or release.candidate.conditions != task.conditions:
        return []
    kl = {kind: divergence.kl for kind, divergence in release.verdict.divergences.items()}
    return [Baseline("the release", release.version, release.candidate, kl)]


def _source(plan: Plan, bench: Bench, release: Result | None) -> Evaluation | None:
    """Usually from the store. A source that is gone costs the night its KL, and nothing else."""
    if not (release and release.source_version):
        return None
    try:
        source = evaluation.read_source(plan, release.source_version)
        return bench.evaluate(Subject.source(plan, source))[0]
    except NibbleflowError as error:
        log.warning("The source cannot be evaluated: %s", error)
        return None
