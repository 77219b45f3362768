"""The two heavy stages of a release, which run within it or as deployments on other work pools."""

from dataclasses import replace

from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.client.launchers import has_gpu
from nibbleflow.errors import UsageError
from nibbleflow.evaluate.reserve import Reserve
from nibbleflow.evaluate.results import ReloadRecord
from nibbleflow.evaluate.task import EvalTask
from nibbleflow.flows.definition import flow
from nibbleflow.flows.proof import go_on_with_reserve, with_w4a4
from nibbleflow.flows.references import (
    evaluate_production,
    evaluate_reference,
    launch_production,
    with_source_replies,
)
from nibbleflow.flows.repair import climb
from nibbleflow.lifecycle.builds import Build
from nibbleflow.lifecycle.engine_slot import ColdStart, EngineSlot, Served
from nibbleflow.lifecycle.model_under_test import ModelUnderTest
from nibbleflow.lifecycle.options import AUTO_SHARE, ReleaseOptions, StageOptions
from nibbleflow.lifecycle.records import Job, PendingCandidates, ResultKey, already_uploaded
from nibbleflow.lifecycle.results import EvaluatedCandidate, Production, References, rank
from nibbleflow.registry.documents import timestamped_key
from nibbleflow.registry.registry import Registry
from nibbleflow.tasks import engines, evaluation, exports, inputs, quantization, storage

NOT_SERVED = ReloadRecord(cold_start_reason="this very checkpoint was evaluated before")


def quantize_stage(options: ReleaseOptions) -> PendingCandidates:
    """Snapshot the source and quantize it by each recipe. Each upload runs beside the steps that follow."""
    calibration = inputs.load_calibration(options)
    source = inputs.snapshot(options)
    uploads = []
    repairs = {}
    for recipe in options.recipes:
        build = Build(
            Registry(options.store).url, options.name, source, recipe, calibration, has_gpu(options.device)
        )
        if options.fp8_share == AUTO_SHARE:
            build, repairs[recipe.name] = climb(options, build)
        if manifest := quantization.find_candidate(options, build):
            uploads.append(already_uploaded(manifest))
        else:
            manifest = quantization.quantize(options, build)
            uploads.append(quantization.upload.submit(options, build, manifest))
    return PendingCandidates(source, uploads, repairs)


def import_stage(options: ReleaseOptions) -> PendingCandidates:
    """Snapshot the source and the candidate that was given. Its upload runs beside the steps that follow."""
    source = inputs.snapshot(options)
    candidate = exports.snapshot_candidate(options, source)
    return PendingCandidates(source, [exports.upload_candidate.submit(options, candidate)])


def evaluate_stage(
    job: Job, task: EvalTask, reserve: Reserve | None, candidates: PendingCandidates
) -> ResultKey:
    """Evaluate the source, production and each candidate; then gate the candidates and store the results."""
    options = job.plan
    with EngineSlot(options) as engine:
        source = evaluate_reference(options, engine, task, ModelUnderTest.from_source(candidates.source))
        engine.stop()
        task = with_source_replies(task, source)
        production = evaluate_production(job, engine, task)
        references = References(candidates.source, source, production, reserve, task.is_gsm8k)
        evaluated = []
        for wait_for_upload in candidates.uploads:
            candidate = _evaluate_candidate(options, engine, task, production, wait_for_upload())
            evaluated.append(replace(candidate, repair=candidates.repairs.get(candidate.recipe)))
        results = [evaluation.gate(job, references, candidate) for candidate in evaluated]
        best = [candidate.recipe for candidate in evaluated].index(rank(results)[0].recipe)
        results[best] = go_on_with_reserve(job, engine, references, evaluated[best], results[best])

    results = [with_w4a4(options, task, *pair) for pair in zip(evaluated, results, strict=True)]
    return storage.store_results(options, candidates.wait(), results, timestamped_key())


def _evaluate_candidate(
    options: ReleaseOptions, engine: EngineSlot, task: EvalTask, production: Production, manifest: Manifest
) -> EvaluatedCandidate:
    """Reuse a candidate's evaluation, or else serve it as a live server would, by a reload."""
    model = ModelUnderTest.from_store(options.name, manifest, f"candidate {manifest.provenance.recipe}")
    if answers := evaluation.find_evaluation(options, task, model):
        return EvaluatedCandidate(manifest, answers, NOT_SERVED)
    folder = engines.pull(options, model)
    running = engine.served or launch_production(options, engine, production)
    served: Served | ColdStart = production.cold_start
    if running:
        served = engines.reload(engine, model.role, running, folder)
    if isinstance(served, ColdStart):
        served = engines.launch(engine, model.role, folder, served)
    answers = evaluation.evaluate(served, task, model)
    evaluation.store_evaluation(options, task, model, answers)
    return EvaluatedCandidate(manifest, answers, served.reload)


@flow("quantize", "quantize-{name}")
def quantize(stage: StageOptions) -> None:
    """Run a release's first stage on this worker. The release flow starts it."""
    job = storage.read_job(stage)
    candidates = quantize_stage(job.plan).wait()
    storage.write_job(stage, job.model_copy(update={"candidates": candidates}))


@flow("evaluate", "evaluate-{name}")
def evaluate(stage: StageOptions) -> None:
    """Run a release's second stage on this worker. The release flow starts it."""
    job = storage.read_job(stage)
    if not job.candidates:
        raise UsageError(
            "Nothing has been quantized. quantize_on must name a deployment of the quantize flow."
        )
    task = inputs.load_questions(job.plan)
    reserve = inputs.load_reserve(job.plan, task)
    key = evaluate_stage(job, task, reserve, PendingCandidates.from_uploaded(job.candidates))
    storage.write_job(stage, job.model_copy(update={"result": key}))
