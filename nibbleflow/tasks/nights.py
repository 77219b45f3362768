"""The steps that judge a night and record it."""

from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.nights import Night
from nibbleflow.evaluate.results import Result
from nibbleflow.evaluate.task import EvalTask
from nibbleflow.lifecycle import night_records, nights
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.registry.registry import Registry
from nibbleflow.tasks.artifacts import publish_summary
from nibbleflow.tasks.step import step


@step("read baselines", "of {options.name}", retry=True)
def read_history(
    options: ReleaseOptions, task: EvalTask, tonight: Evaluation, release: Result | None, accept: bool
) -> nights.History:
    """Read the earlier evaluations that tonight's is compared with."""
    return nights.read_history(options, task, tonight, release, accept)


@step("gate", "{options.name}@{options.alias}")
def gate(
    options: ReleaseOptions,
    task: EvalTask,
    manifest: Manifest,
    tonight: Evaluation,
    source: Evaluation | None,
    history: nights.History,
    accept: bool,
) -> Night:
    """Judge tonight's evaluation against the baselines."""
    return nights.judge_night(options, task, manifest.version, tonight, source, history, accept)


@step("store night", "of {night.name}", retry=True)
def store_night(store: str | None, night: Night, answers: Evaluation | None) -> Night:
    """Record the night and publish its summary. A model that is not in the store gets no record there."""
    registry = Registry(store)
    if night.name in registry.names():
        night = night_records.store_night(registry, night, answers)
    publish_summary(f"nightly-{night.name}", None, night.summary())
    return night
