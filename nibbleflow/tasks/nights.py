"""The steps that judge a night and record it."""

from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.nights import Baseline, Night
from nibbleflow.evaluate.results import Result
from nibbleflow.evaluate.task import EvalTask
from nibbleflow.lifecycle import nights
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.registry.registry import Registry
from nibbleflow.tasks.artifacts import publish_summary
from nibbleflow.tasks.step import step


@step("read baselines", "of {options.name}", retry=True)
def read_baselines(options: ReleaseOptions, task: EvalTask, release: Result | None) -> list[Baseline]:
    """Read the earlier evaluations that tonight's is compared with."""
    return nights.read_baselines(options, task, release)


@step("gate", "{options.name}@{options.alias}")
def gate(
    options: ReleaseOptions,
    task: EvalTask,
    manifest: Manifest,
    tonight: Evaluation,
    source: Evaluation | None,
    baselines: list[Baseline],
    accept: bool,
) -> Night:
    """Judge tonight's evaluation against the baselines."""
    return nights.judge_night(options, task, manifest.version, tonight, source, baselines, accept)


@step("store night", "of {night.name}", retry=True)
def store_night(store: str | None, night: Night, answers: Evaluation | None) -> Night:
    """Record the night and publish its summary. A model that is not in the store gets no record there."""
    registry = Registry(store)
    if night.name in registry.names():
        night = nights.store_night(registry, night, answers)
    publish_summary(f"nightly-{night.name}", None, night.summary())
    return night
