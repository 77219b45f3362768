"""The steps that read a release's inputs: questions, calibration text and the source."""

import heapq
import logging
from dataclasses import replace
from pathlib import Path

from nibbleflow.checkpoint.any_model import open_model
from nibbleflow.checkpoint.doubts import checkpoint_warnings
from nibbleflow.checkpoint.manifest import Provenance, build_manifest
from nibbleflow.checkpoint.verify import manifest_for
from nibbleflow.client.launchers import has_gpu
from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate import reserve
from nibbleflow.evaluate.options import AUTO_RESERVE
from nibbleflow.evaluate.task import EvalTask, load_task
from nibbleflow.files.hub import HubRepository
from nibbleflow.lifecycle.context_check import require_fitting_questions
from nibbleflow.lifecycle.options import INPUT_FILES, ReleaseOptions
from nibbleflow.lifecycle.records import Source
from nibbleflow.options.common import HubOptions
from nibbleflow.quantize import calibration
from nibbleflow.registry.inputs import store_input_file
from nibbleflow.registry.locate import find_model, locate_source
from nibbleflow.registry.promotion import promote
from nibbleflow.registry.registry import Registry
from nibbleflow.tasks.step import step

log = logging.getLogger(__name__)
LONGEST_CHECKED = 64  # tokenizing every prompt of a large reserve would take longer than answering it


@step("load questions", retry=True)
def load_questions(options: ReleaseOptions) -> EvalTask:
    """Read the questions, shots and fidelity texts."""
    return load_task(options, options.only(HubOptions))


@step("check questions", retry=True)
def check_questions(options: ReleaseOptions, task: EvalTask) -> None:
    """Refuse questions that are too long for the source, from its configuration and tokenizer alone."""
    found = find_model(options.model, options.store, options.only(HubOptions), options.base_model)
    require_fitting_questions(options, task, found)


@step("load reserve", retry=True)
def load_reserve(options: ReleaseOptions, task: EvalTask) -> reserve.Reserve | None:
    """Read the reserve and fix the looks at it. One that nobody asked for may be missing, with a warning."""
    try:
        return _fitting_reserve(options, task)
    except NibbleflowError as error:
        if options.reserve != AUTO_RESERVE or options.reserve_questions:
            raise
        log.warning("The gate has no reserve, because it cannot be used. %s", error)
        return None


def _fitting_reserve(options: ReleaseOptions, task: EvalTask) -> reserve.Reserve | None:
    hub = options.only(HubOptions)
    texts = calibration.load_calibration(options.calibration, hub=hub).plain_texts()
    found = reserve.load_reserve(options, task, hub, options.confidence, texts, has_gpu(options.device))
    if found:
        problems = [problem for part in found.tasks for problem in part.problems]
        longest = heapq.nlargest(LONGEST_CHECKED, problems, key=lambda problem: len(problem.question))
        source = find_model(options.model, options.store, hub, options.base_model)
        require_fitting_questions(
            options, replace(task, name=f"the reserve ({found.name})", problems=longest), source
        )
    return found


@step("load calibration", retry=True)
def load_calibration(options: ReleaseOptions) -> calibration.Calibration:
    """Read the calibration text."""
    return calibration.load_calibration(
        options.calibration, options.calibration_tokens, options.only(HubOptions), options.sampled_tokens
    )


@step("snapshot", "source", retry=True)
def snapshot(options: ReleaseOptions) -> Source:
    """Fetch and check the source, and name it by its content."""
    located = locate_source(options.model, options.store, options.only(HubOptions), options.base_model)
    checkpoint = open_model(located.path)
    manifest = build_manifest(checkpoint, Provenance())
    return Source(
        model=located.model,
        commit=located.commit,
        version=manifest.version,
        weight_version=manifest.weight_version,
        size=checkpoint.size,
        lineage=located.lineage,
        warnings=checkpoint_warnings(checkpoint),
        folder=located.path,
    )


@step("find commit", "of {options.model}", retry=True)
def find_commit(options: ReleaseOptions) -> str:
    """Ask the hub which commit the source's revision names now."""
    return HubRepository(options.model, options.only(HubOptions)).commit


@step("share inputs", retry=True)
def share_inputs(options: ReleaseOptions) -> ReleaseOptions:
    """Put into the store what only this host can see, and return options that name those copies."""
    registry = Registry(options.store)
    copies: dict[str, str | None] = {}
    for field in INPUT_FILES:
        where = getattr(options, field)
        if where and Path(where).is_absolute() and Path(where).is_file():
            copies[field] = store_input_file(registry, options.name, Path(where))
    found = find_model(options.model, options.store, options.only(HubOptions), options.base_model)
    if found.is_local:
        found.read_configuration().summary.require_source(options.model)
        located = found.fetch()
        name = f"{options.name[:90]}.source"
        manifest = manifest_for(located.path)
        manifest.provenance.lineage = located.lineage
        registry.push(located.path, name, manifest)
        promote(registry, name, manifest.version, "latest", f"the source of {options.name}")  # so gc keeps it
        copies |= {"model": f"{name}@{manifest.version}", "revision": None, "base_model": None}
    return replace(options, **copies)  # type: ignore[arg-type]
