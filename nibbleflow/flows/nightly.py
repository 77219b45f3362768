"""Keeps production current, and watches it."""

import logging
import os
from datetime import UTC, datetime
from typing import Any

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.nights import BadNightError, Night
from nibbleflow.evaluate.results import RejectedError, Result
from nibbleflow.evaluate.task import EvalTask
from nibbleflow.flows.definition import flow
from nibbleflow.flows.missed_runs import is_superseded
from nibbleflow.flows.references import evaluate_reference, with_source_replies
from nibbleflow.flows.release import release
from nibbleflow.lifecycle.as_released import options_as_released
from nibbleflow.lifecycle.engine_slot import EngineSlot
from nibbleflow.lifecycle.model_under_test import ModelUnderTest
from nibbleflow.lifecycle.options import NightlyOptions, ReleaseOptions
from nibbleflow.tasks import engines, evaluation, inputs, lookups, nights, notices

log = logging.getLogger(__name__)
ENGINE_OVERRIDES = ("tp_size", "engine", "engine_python", "engine_arg")


@flow("nightly")
def nightly(options: NightlyOptions) -> list[Night]:
    """Release a new upstream revision, evaluate production again, and fail on a regression."""
    if is_superseded():
        log.info("This night was missed, and a later one is due, so it is skipped")
        return []
    block = options.notify or os.environ.get("NIBBLEFLOW_NOTIFY")
    if block:
        notices.load_block(block)  # a wrong name must show tonight, not on the night of a regression
    try:
        names = [options.name] if options.name else lookups.list_models(options.store, options.alias)
    except Exception as error:
        outcomes = [_failed_night("the store", options.alias, error)]
    else:
        outcomes = [_watch_model(options, name) for name in names]
    bad = [night for night in outcomes if not night.is_good]
    if not bad:
        return outcomes
    if block:
        subject = "nibbleflow: " + ", ".join(f"{night.name} {night.outcome}" for night in bad)
        notices.notify(block, subject, str(BadNightError(bad)))
    raise BadNightError(outcomes)


def _watch_model(options: NightlyOptions, name: str) -> Night:
    """Run one model's night. Trouble with it, or with its upstream, stops nothing else."""
    upstream_news = None
    upstream_failed = False
    try:
        if options.release_upstream:
            upstream_news = _release_upstream(options, name)
    except Exception as error:
        upstream_news = f"upstream could not be released: {_explain(error)}"
        upstream_failed = True

    answers = None
    try:
        night, answers = _evaluate_production(options, name)
    except Exception as error:
        night = _failed_night(name, options.alias, error)
    night.upstream = upstream_news
    if upstream_failed and upstream_news and night.outcome == "ok":
        night.outcome = "error"
        night.reason = upstream_news

    try:
        return nights.store_night(options.store, night, answers)
    except Exception as error:  # people must hear of a store that is down, too
        reason = f"{night.reason}; not recorded: {_explain(error)}"
        return night.model_copy(update={"outcome": "error", "reason": reason})


def _release_upstream(options: NightlyOptions, name: str) -> str | None:
    """Release the source if it has changed, under the last release's own gate, and say what happened."""
    last = lookups.find_release_behind(options.store, name, options.alias)
    if not last:
        return "not checked: nibbleflow did not release this model"
    if not last.parameters:
        return "not checked: its release did not record its parameters. Release it once more"
    if last.parameters.get("candidate"):
        return "not checked: its candidate was made by another tool, so a new source needs a new --candidate"
    # What is changed for the night must not loosen that gate.
    again = options_as_released(last, _on_this_host(options, name))
    if again.has_logged_suites:
        return "not checked: a new source needs new logs of lm-eval's, so release it yourself"
    is_one_commit = last.commit and not last.lineage  # an adapter's commit says nothing of its base
    revision = inputs.find_commit(again) if is_one_commit else inputs.snapshot(again).version
    # A revision that was rejected, or rolled back from, is not new.
    if revision in (last.commit, last.source_version, *lookups.list_judged_revisions(again)):
        return None
    try:
        return f"released {revision[:12]} as {release(**again.to_values()).result.version}"
    except RejectedError as error:
        return f"{revision[:12]} is new, but {error}"


def _evaluate_production(options: NightlyOptions, name: str) -> tuple[Night, Evaluation]:
    """Ask production afresh, because what is watched is the whole of serving it, and judge the answers."""
    manifest = lookups.read_manifest(options.store, name, options.alias)
    last = lookups.find_release_behind(options.store, name, options.alias)
    asked = options_as_released(last, options.overrides | _on_this_host(options, name))
    if asked.launches_peer:
        engines.check_engine(asked)
    task = inputs.load_questions(asked)
    source = _evaluate_source(asked, task, last)
    task = with_source_replies(task, source)

    production = ModelUnderTest.from_store(name, manifest, f"{name}@{options.alias}")
    folder = engines.pull(asked, production)
    with EngineSlot(asked, deterministic=True) as engine:  # so that a changed answer is a real change
        served = engines.launch(engine, production.role, folder)
        tonight = evaluation.evaluate(served, task, production)

    history = nights.read_history(asked, task, tonight, last, options.accept)
    night = nights.gate(asked, task, manifest, tonight, source, history, options.accept)
    return night, tonight


def _evaluate_source(options: ReleaseOptions, task: EvalTask, last: Result | None) -> Evaluation | None:
    """Get the source's evaluation, usually from the store. A source that is gone costs only the KL."""
    is_needed = any(each.texts or each.num_replies_read for each in task.with_suites)
    if not (is_needed and last and last.source_version):
        return None
    try:
        source = ModelUnderTest.from_source(lookups.find_source(options, last), f"source of {options.name}")
        with EngineSlot(options) as engine:
            return evaluate_reference(options, engine, task, source)
    except NibbleflowError as error:
        log.warning("The source cannot be evaluated: %s", error)
        return None


def _on_this_host(options: NightlyOptions, name: str) -> dict[str, Any]:
    """Return the changes to a release's options that say what runs where, and nothing about the gate."""
    return {
        "name": name,
        "alias": options.alias,
        "store": options.store,
        "device": options.device,
        **{key: options.overrides.get(key) for key in ENGINE_OVERRIDES},
    }


def _failed_night(name: str, alias: str, error: Exception) -> Night:
    return Night(time=datetime.now(UTC), name=name, outcome="error", alias=alias, reason=_explain(error))


def _explain(error: Exception) -> str:
    if isinstance(error, NibbleflowError | OSError):
        return str(error)
    log.error("An unexpected failure", exc_info=error)
    return f"{type(error).__name__}: {error}"
