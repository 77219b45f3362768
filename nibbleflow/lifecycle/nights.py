"""Judges a night against earlier ones, and keeps the record of nights in the store."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from nibbleflow.evaluate import fidelity
from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.nights import Baseline, Night, NightOutcome, changed_answers, regressions, trend_page
from nibbleflow.evaluate.results import Result
from nibbleflow.evaluate.task import EvalTask
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.registry.documents import Documents, content_key
from nibbleflow.registry.registry import PARALLEL_READS, Registry
from nibbleflow.settings import PRODUCTION

NIGHTS = "nights"
ANSWERS = "nights/answers"
NIGHTS_KEPT_IN_VIEW = 366


def read_baselines(options: ReleaseOptions, task: EvalTask, release: Result | None) -> list[Baseline]:
    """Find the last good night, and the first since a loss was accepted, so that small losses cannot add up.

    Where no night can be compared, the release is the baseline if it asked the same questions.
    """
    registry = Registry(options.store)
    conditions = _conditions(options, task)
    good: list[tuple[str, Night]] = []
    for key, night in _recent(registry.documents(options.name, NIGHTS), options.alias).items():
        if night.accuracy and night.outcome != "regression" and night.conditions == conditions:
            if night.outcome == "accepted":
                good.clear()
            good.append((key, night))
    if not good:
        return _release_as_baseline(release, task)
    answers = registry.documents(options.name, ANSWERS)
    last_and_first = dict([good[-1], good[0]])
    return [
        Baseline(f"the {night.time:%Y-%m-%d} run", night.version, answers.require(key, Evaluation), night.kl)
        for key, night in last_and_first.items()
    ]


def judge_night(
    options: ReleaseOptions,
    task: EvalTask,
    version: str,
    tonight: Evaluation,
    source: Evaluation | None,
    baselines: list[Baseline],
    accept: bool,
) -> Night:
    """Look for proved losses in tonight's evaluation. `accept` makes it the new normal whatever they are."""
    measured = fidelity.measure_fidelity(source.probe if source else None, tonight.probe, options.confidence)
    losses = regressions(version, tonight, measured.kinds, baselines, options)
    outcome: NightOutcome = "regression" if losses else "ok"
    if losses:
        reason = "; ".join(losses)
    elif baselines:
        reason = f"no proved loss since {' or '.join(baseline.label for baseline in baselines)}"
    else:
        reason = "the first of its kind"
    if tonight.deterministic and (changes := changed_answers(version, tonight, baselines)):
        reason += f"; {changes}"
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
        accuracy=tonight.estimate,
        kl={kind: divergence.kl for kind, divergence in measured.kinds.items()},
        speed=round(tonight.speed, 1),
    )


def store_night(registry: Registry, night: Night, answers: Evaluation | None) -> Night:
    """Write the night and the trend page, and return the night with that page's address."""
    key = f"{night.time:%Y%m%dT%H%M%S%fZ}"
    nights = registry.documents(night.name, NIGHTS)
    trend = "trend" if night.alias == PRODUCTION else f"trend-{night.alias}"
    if answers:
        registry.documents(night.name, ANSWERS).write(key, answers)
    night = night.model_copy(update={"trend_url": nights.url(f"{trend}.html")})
    nights.write(key, night)
    nights.write_page(trend, trend_page(night.name, list(_recent(nights, night.alias).values())))
    return night


def _conditions(options: ReleaseOptions, task: EvalTask) -> str:
    """Hash what nights share if they can be compared. An engine's upgrade is watched, so it is no part."""
    conditions = [task.conditions, task.texts, options.emulate_w4a4]
    if options.launches_peer:
        conditions.append(options.engine)
    return content_key(*conditions)


def _recent(nights: Documents, alias: str) -> dict[str, Night]:
    keys = nights.names()[-NIGHTS_KEPT_IN_VIEW:]
    with ThreadPoolExecutor(PARALLEL_READS) as pool:
        records = pool.map(lambda key: nights.read_if_intact(key, Night), keys)
        return {
            key: night for key, night in zip(keys, records, strict=True) if night and night.alias == alias
        }


def _release_as_baseline(release: Result | None, task: EvalTask) -> list[Baseline]:
    if not release or release.candidate.conditions != task.conditions:
        return []
    kl = {kind: divergence.kl for kind, divergence in release.verdict.divergences.items()}
    return [Baseline("the release", release.version, release.candidate, kl)]
