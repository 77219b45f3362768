"""Getting the questions, asking them, and remembering the answers by what was asked of what."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from nibbleflow import __version__
from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate import run
from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.servers import ModelServer
from nibbleflow.evaluate.task import EvalTask
from nibbleflow.registry.documents import content_key
from nibbleflow.registry.locate import locate
from nibbleflow.tasks.plan import Plan, Source
from nibbleflow.tasks.policy import stage

log = logging.getLogger(__name__)


class Subject(NamedTuple):
    """A model to evaluate. It is fetched only if it has to be."""

    label: str
    version: str
    weight_version: str
    is_quantized: bool
    fetch: Callable[[], Path]

    @classmethod
    def stored(cls, plan: Plan, manifest: Manifest) -> "Subject":
        label = f"{plan.name}@{manifest.version}"
        return cls(label, manifest.version, manifest.weight_version, True, lambda: checkout(plan, manifest))

    @classmethod
    def source(cls, plan: Plan, source: Source) -> "Subject":
        return cls(
            source.model,
            source.version,
            source.weight_version,
            False,
            lambda: source.folder or fetch(plan, source),
        )


@stage("load questions", retry=True)
def load_task(plan: Plan) -> EvalTask:
    return plan.load(plan.hub)


@stage("read manifest", retry=True)
def resolve(plan: Plan, version: str) -> Manifest:
    return plan.registry.resolve(plan.name, version)


@stage("find source", retry=True)
def read_source(plan: Plan, version: str) -> Source:
    return plan.registry.documents(plan.name, "sources").require(version, Source)


@stage("read file", retry=True)
def read_file(plan: Plan, manifest: Manifest, file: str) -> bytes | None:
    return plan.registry.read_file(plan.name, manifest, file)


@stage("pull", retry=True)
def checkout(plan: Plan, manifest: Manifest) -> Path:
    return plan.registry.checkout(plan.name, manifest)


@stage("snapshot", retry=True)
def fetch(plan: Plan, source: Source) -> Path:
    return locate(source.model, plan.store, plan.model_copy(update={"revision": source.commit}).hub).path


@stage("evaluate")
def evaluate(url: str, task: EvalTask, label: str, weight_version: str) -> Evaluation:
    """The score is proved to be that of these very weights."""
    with ModelServer(url) as server:
        if (served := server.info["weight_version"]) != weight_version:
            raise NibbleflowError(f"The engine serves the weights {served}, not {label}'s {weight_version}.")
        return run.evaluate(server, task, label)


def evaluation_key(plan: Plan, task: EvalTask, subject: Subject) -> str:
    """Another kind or number of devices rounds differently, so its answers are not reused."""
    from nibbleflow.engine.backends.device import device_kind

    emulated = plan.emulate_w4a4 and subject.is_quantized
    machine = (device_kind(plan.device), plan.tp_size)
    rest = content_key(task.conditions, task.texts, emulated, machine, __version__)
    return f"{subject.version}/{rest}"


@stage("find evaluation", retry=True)
def recall(plan: Plan, key: str) -> Evaluation | None:
    if found := plan.registry.documents(plan.name, "evaluations").recall(key, Evaluation):
        log.info("Reusing the evaluation of %s", found.model)
    return found


@stage("store evaluation", retry=True)
def remember(plan: Plan, key: str, evaluation: Evaluation) -> None:
    plan.registry.documents(plan.name, "evaluations").write(key, evaluation)
