"""Goes through a release's steps in their order, and notes what each one would do."""

import os
from pathlib import Path

from nibbleflow import settings
from nibbleflow.checkpoint.any_model import open_model
from nibbleflow.checkpoint.manifest import Manifest, Provenance, manifest_of
from nibbleflow.client.launchers import launcher_for
from nibbleflow.engine.backends.device import choose_device
from nibbleflow.errors import NibbleflowError, UnreachableError
from nibbleflow.evaluate.reserve import Reserve
from nibbleflow.evaluate.task import EvalTask
from nibbleflow.lifecycle import first_checks
from nibbleflow.lifecycle.dry_run.engines import plan_engine
from nibbleflow.lifecycle.dry_run.plan import Download, Plan, ReservePlan, Step
from nibbleflow.lifecycle.dry_run.questions import plan_questions
from nibbleflow.lifecycle.dry_run.reuse import NOT_HERE, PlannedCandidate, StoredWork
from nibbleflow.lifecycle.dry_run.space import Write, disk_needs, memory_need, nearest_folder
from nibbleflow.lifecycle.exports import hash_candidate
from nibbleflow.lifecycle.model_under_test import ModelUnderTest
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.lifecycle.paths import list_data_files
from nibbleflow.quantize.footprint import Footprint
from nibbleflow.registry.adapters import AdapterOnBase
from nibbleflow.registry.inputs import is_local_file
from nibbleflow.registry.locations import Preview, preview_version
from nibbleflow.registry.registry import Registry, model_key


def plan_release(options: ReleaseOptions) -> Plan:
    """Make a release's first checks, which raise as they would there, and say what it would do next."""
    if options.launches_peer and not options.evaluate_on:
        launcher_for(options).check()
    registry = Registry(options.store)
    not_checked = _check_store(registry, options.name)
    last_move = registry.aliases(options.name).current(options.alias)
    task = first_checks.load_questions(options)
    if options.candidate is not None:
        first_checks.check_candidate(options)
    first_checks.check_questions(options, task)
    reserve = first_checks.load_reserve(options, task)
    for deployment in filter(None, (options.quantize_on, options.evaluate_on)):
        not_checked.append(f"the deployment {deployment}, and its worker's cache, disk and memory")
    plan = Plan(
        name=options.name,
        store=registry.url,
        alias=options.alias,
        production=last_move.version if last_move else None,
        promote=options.promote,
        question_sets=plan_questions(options, task),
        reserve=_plan_reserve(reserve),
        warnings=[warning for each in task.with_suites for warning in each.warnings],
        not_checked=not_checked,
    )
    _Planner(options, task, plan).fill_in()
    return plan


def _check_store(registry: Registry, name: str) -> list[str]:
    """Check a folder's permissions, since nothing may be written, and list what that leaves open."""
    folder = registry.storage.local_path(model_key(name))
    if not folder:
        return ["whether the store can be written"]
    folder = nearest_folder(folder)
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise NibbleflowError(f"The store cannot be written at {folder}.")
    return []


def _plan_reserve(reserve: Reserve | None) -> ReservePlan | None:
    if not reserve:
        return None
    return ReservePlan(name=reserve.name, questions=sum(len(task.problems) for task in reserve.tasks))


class _Planner:
    """Adds to a plan what follows the first checks."""

    def __init__(self, options: ReleaseOptions, task: EvalTask, plan: Plan) -> None:
        self._options = options
        self._task = task
        self._plan = plan
        self._work = StoredWork(options)
        self._store = Registry(options.store).storage.local_path("") or plan.store
        self._writes: list[Write] = []
        self._found = first_checks.find_source(options)
        self._configuration = self._found.read_configuration()
        plan.engines.append(plan_engine(options, "source", self._configuration))
        self._footprint = Footprint.from_config(self._configuration.config)
        self._preview = self._found.preview()
        self._source = self._work.identify_source(self._found, self._preview)

    def fill_in(self) -> None:
        """Plan the source, the candidates and the evaluations, and add up the space that they take."""
        self._plan_inputs()
        is_given = self._options.candidate is not None
        candidates = [self._plan_given_candidate()] if is_given else self._plan_quantizing()
        self._plan.steps += [candidate.step for candidate in candidates]
        self._plan_evaluations(candidates)
        self._plan.disk = disk_needs(self._writes)

    def _plan_inputs(self) -> None:
        options = self._options
        is_here = self._found.is_local or not (options.quantize_on and options.evaluate_on)
        self._add_download("source", self._preview, is_here)
        size = self._preview.weight_bytes
        if is_here and isinstance(self._found, AdapterOnBase):
            size = self._footprint.total * self._footprint.plain_bytes(size)
            self._writes.append(Write("the merged model", settings.home(), size))
        if self._found.is_local and (options.quantize_on or options.evaluate_on):
            self._writes.append(Write("the source's copy", self._store, size))
        for location in filter(is_local_file, list_data_files(options.to_values())):
            self._writes.append(Write("data files", self._store, Path(location).stat().st_size))
        if self._source:
            self._plan.warnings += [f"In the source: {warning}" for warning in self._source.warnings]

    def _plan_given_candidate(self) -> PlannedCandidate:
        found = first_checks.find_given_candidate(self._options)
        self._plan.engines.append(plan_engine(self._options, "candidate", found.read_configuration()))
        preview = found.preview()
        self._add_download("candidate", preview)
        manifest = None
        if preview.snapshot:
            folder = preview.snapshot.path
            manifest = manifest_of(open_model(folder), hash_candidate(folder), Provenance())
        if not (manifest and self._work.is_complete(manifest)):
            self._writes.append(Write("the candidate", self._store, preview.weight_bytes))
        return PlannedCandidate("candidate", Step(name="verify and store candidate", action="run"), manifest)

    def _plan_quantizing(self) -> list[PlannedCandidate]:
        options = self._options
        calibration = first_checks.load_calibration(options)
        sequences = calibration.tokenize(
            self._found.load_tokenizer(), self._configuration.summary.context_length
        )
        num_tokens = sum(map(len, sequences)) + (options.sampled_tokens or 0)
        candidates = []
        for recipe in options.recipes:
            candidate = self._work.find_candidate(self._source, recipe, calibration)
            candidates.append(candidate)
            if candidate.manifest:  # a release checks its hashes, for which it needs a copy
                self._add_stored_version(candidate.role, candidate.manifest)
                continue
            size = self._footprint.candidate_bytes(recipe, self._preview.weight_bytes)
            self._plan.candidate_bytes[candidate.role] = size
            self._writes.append(Write("candidates", self._store, size))
            if not (options.quantize_on and options.evaluate_on):
                self._writes.append(Write("work in progress", settings.home(), size))
            if not options.quantize_on:
                is_on_gpu = choose_device(options.device) == "cuda"
                tokens = num_tokens if recipe.needs_calibration else 0
                needed = self._footprint.quantizing_bytes(
                    recipe, tokens, bool(options.sampled_tokens), is_on_gpu
                )
                self._plan.memory.append(memory_need(f"quantizing with {recipe.name}", needed, is_on_gpu))
        return candidates

    def _plan_evaluations(self, candidates: list[PlannedCandidate]) -> None:
        options = self._options
        work = self._work
        source_step, task = self._plan_source_evaluation()
        steps = []
        production = self._read_production()
        if production and any(each.has_labels for each in self._task.with_suites):
            model = ModelUnderTest.from_store(options.name, production, "production")
            steps.append(work.find_evaluation(options, task, model)[0])
        steps += [work.evaluation_of(options, task, candidate, candidate.role) for candidate in candidates]
        is_serving_stored = any(step.action != "reuse" for step in steps)
        if production and is_serving_stored and not options.evaluate_on:
            self._add_stored_version("production", production)
        steps = [source_step, *steps, *self._plan_w4a4(task, candidates)]
        self._plan.steps += steps
        if any(step.action != "reuse" for step in steps) and not options.evaluate_on:
            self._plan_serving_memory(is_reloaded=is_serving_stored and bool(production or candidates[1:]))

    def _plan_source_evaluation(self) -> tuple[Step, EvalTask | None]:
        """Also return the other models' task, or None if it holds replies that the source has yet to give."""
        task = self._task
        if self._source:
            model = ModelUnderTest.from_source(self._source)
            step, evaluation = self._work.find_evaluation(self._options, task, model)
            if evaluation:
                return step, task.reading_replies_of(evaluation)
        else:
            step = self._work.unknown_evaluation("source", NOT_HERE)
        return step, task if all(each.has_labels for each in task.with_suites) else None

    def _plan_w4a4(self, task: EvalTask | None, candidates: list[PlannedCandidate]) -> list[Step]:
        """Plan the measurement of KL with 4-bit activations, for candidates that have scales for them."""
        options = self._options
        if options.candidate is not None:
            has_scales = (
                first_checks.find_given_candidate(options).read_configuration().summary.has_input_scales
            )
        else:
            has_scales = not options.weight_only
        if options.emulate_w4a4 or not has_scales or not self._task.texts:
            return []
        emulating = options.on_own_engine(emulate_w4a4=True)
        task = task.for_fidelity(task.texts) if task else None
        return [
            self._work.evaluation_of(emulating, task, candidate, f"{candidate.role} in W4A4")
            for candidate in candidates
            if "W4A16" not in candidate.role
        ]

    def _plan_serving_memory(self, is_reloaded: bool) -> None:
        engine = self._plan.engines[0]
        is_on_gpu = engine.device == "cuda"
        size = self._footprint.serving_bytes(is_on_gpu)
        if is_on_gpu:
            size //= self._options.tp_size
        elif is_reloaded and not self._options.launches_peer:
            size *= 2  # the new weights are staged beside the old ones
        self._plan.memory.append(memory_need("serving (without the KV cache)", size, is_on_gpu))

    def _read_production(self) -> Manifest | None:
        """Read production's manifest. As in a release, a damaged one does not block its replacement."""
        if not self._plan.production:
            return None
        try:
            return Registry(self._options.store).resolve(self._options.name, self._plan.production)
        except UnreachableError:
            raise
        except NibbleflowError as error:
            self._plan.warnings.append(f"Production cannot be compared. {error}")
            return None

    def _add_stored_version(self, role: str, manifest: Manifest) -> None:
        preview = preview_version(Registry(self._options.store), self._options.name, manifest)
        if preview.download_bytes:
            self._add_download(role, preview)

    def _add_download(self, role: str, preview: Preview, is_for_this_host: bool = True) -> None:
        self._plan.downloads.append(
            Download(
                role=role,
                model=preview.name,
                weight_bytes=preview.weight_bytes,
                download_bytes=preview.download_bytes,
            )
        )
        if preview.download_folder and is_for_this_host:
            self._writes.append(Write("downloads", preview.download_folder, preview.download_bytes))
