"""Looks in the store for the work that a release would reuse, under the release's own keys."""

from typing import NamedTuple

from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.client.launchers import has_gpu
from nibbleflow.errors import CheckpointError
from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.task import EvalTask
from nibbleflow.lifecycle.builds import BUILDS, Build
from nibbleflow.lifecycle.dry_run.plan import Step
from nibbleflow.lifecycle.model_under_test import ModelUnderTest
from nibbleflow.lifecycle.options import AUTO_SHARE, ReleaseOptions
from nibbleflow.lifecycle.records import SOURCES, Source
from nibbleflow.lifecycle.stored_evaluations import EVALUATIONS, find_intact_evaluation
from nibbleflow.quantize.calibration import Calibration
from nibbleflow.quantize.options import Recipe
from nibbleflow.registry.adapters import AdapterOnBase
from nibbleflow.registry.locations import Location, Preview
from nibbleflow.registry.registry import Registry, model_key

NOT_HERE = "that depends on weights which are not here"


class PlannedCandidate(NamedTuple):
    """A candidate, and whether it has to be made."""

    role: str
    step: Step
    manifest: Manifest | None  # set if its content is known already


class StoredWork:
    """The candidates and evaluations that the store holds for one model. They are only read."""

    def __init__(self, options: ReleaseOptions) -> None:
        self._options = options
        self._registry = Registry(options.store)

    def identify_source(self, found: Location | AdapterOnBase, preview: Preview) -> Source | None:
        """Name the source by its weights if they are here, or else by an earlier release's record of it."""
        if preview.snapshot:
            return Source.from_snapshot(preview.snapshot)
        records = self._registry.documents(self._options.name, SOURCES)
        earlier = filter(None, (records.read_if_intact(version, Source) for version in records.names()))
        return next((one for one in earlier if found.is_same_as(one.model, one.commit, one.lineage)), None)

    def find_candidate(self, source: Source | None, recipe: Recipe, text: Calibration) -> PlannedCandidate:
        """Say whether a recipe's candidate would be made or reused."""
        options = self._options
        role = f"candidate {recipe.name}"
        name = f"quantize {role}"
        builds = self._registry.documents(options.name, BUILDS)
        if not builds.names():
            return PlannedCandidate(role, Step(name=name, action="run"), None)
        if options.quantize_on:
            reason = f"that depends on the worker of {options.quantize_on}"
        elif options.fp8_share == AUTO_SHARE:
            reason = "that depends on the FP8 share, which is chosen by measuring"
        elif source is None:
            reason = NOT_HERE
        else:
            build = Build(self._registry.url, options.name, source, recipe, text, has_gpu(options.device))
            manifest = builds.read_if_intact(build.key, Manifest)
            if manifest and self.is_complete(manifest):
                step = Step(name=name, action="reuse", reason=f"the store has it as {manifest.version}")
                return PlannedCandidate(role, step, manifest)
            return PlannedCandidate(role, Step(name=name, action="run"), None)
        return PlannedCandidate(role, Step(name=name, action="unknown", reason=reason), None)

    def find_evaluation(
        self, options: ReleaseOptions, task: EvalTask | None, model: ModelUnderTest
    ) -> tuple[Step, Evaluation | None]:
        """Say whether a known model would be evaluated, and return the evaluation that would be reused."""
        if options.evaluate_on:
            return self.unknown_evaluation(
                model.role, f"that depends on the worker of {options.evaluate_on}"
            ), None
        if task is None:
            return self.unknown_evaluation(model.role, "that depends on the source's replies"), None
        evaluations = self._registry.documents(options.name, EVALUATIONS)
        evaluation = find_intact_evaluation(evaluations, model.evaluation_key(options, task))
        return Step(name=f"evaluate {model.role}", action="reuse" if evaluation else "run"), evaluation

    def evaluation_of(
        self, options: ReleaseOptions, task: EvalTask | None, candidate: PlannedCandidate, role: str
    ) -> Step:
        """Say whether a candidate would be evaluated. One that has yet to be made always is."""
        if candidate.manifest:
            model = ModelUnderTest.from_store(options.name, candidate.manifest, role)
            return self.find_evaluation(options, task, model)[0]
        if candidate.step.action == "run" and options.candidate is None:
            return Step(name=f"evaluate {role}", action="run")
        return self.unknown_evaluation(role, candidate.step.reason or NOT_HERE)

    def unknown_evaluation(self, role: str, reason: str | None) -> Step:
        """Describe an evaluation whose key is not known. It surely runs if the store has none at all."""
        if self._registry.storage.folders(model_key(self._options.name, EVALUATIONS)):
            return Step(name=f"evaluate {role}", action="unknown", reason=reason)
        return Step(name=f"evaluate {role}", action="run")

    def is_complete(self, manifest: Manifest) -> bool:
        """Say whether the store has all of a candidate's files, with the right sizes."""
        try:
            self._registry.require_complete(self._options.name, manifest)
        except CheckpointError:
            return False
        return True
