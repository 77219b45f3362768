"""From a 16-bit model to a stored, evaluated and perhaps promoted NVFP4 checkpoint."""

from contextlib import AbstractContextManager

from nibbleflow.evaluate.results import RejectedError, Release
from nibbleflow.files.atomic import taking_turns
from nibbleflow.flows.definition import flow
from nibbleflow.flows.deployed_runs import find_deployment
from nibbleflow.flows.remote import evaluate_remotely, quantize_remotely
from nibbleflow.flows.stages import evaluate_stage, import_stage, quantize_stage
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.lifecycle.paths import DATA_FILES
from nibbleflow.lifecycle.records import Job
from nibbleflow.registry.documents import content_key
from nibbleflow.registry.registry import Registry
from nibbleflow.settings import lock_folder
from nibbleflow.tasks import engines, exports, inputs, lookups, storage

CHANGED_BY_SHARING = ("revision", "base_model", *DATA_FILES, "suite")


@flow("release", "release-{name}")
def release(options: ReleaseOptions) -> Release:
    """Quantize a model to NVFP4, evaluate it beside its source, store it, and promote it if it passes."""
    with _turn_among_equals(options):
        return _run_release(options)


def _turn_among_equals(options: ReleaseOptions) -> AbstractContextManager[None]:
    """Wait for an equal release on this host, whose candidate and evaluations can then be reused."""
    key = content_key(options.to_values(), Registry(options.store).url)
    return taking_turns(lock_folder(key), f"running the same release of {options.name}")


def _run_release(options: ReleaseOptions) -> Release:
    # Whatever can be refused cheaply is refused before the download.
    if options.launches_peer and not options.evaluate_on:
        engines.check_engine(options)
    for deployment in filter(None, (options.quantize_on, options.evaluate_on)):
        find_deployment(deployment)
    storage.check_store(options)
    last_move = lookups.find_production(options)
    task = inputs.load_questions(options)
    if options.candidate is not None:
        exports.check_candidate(options)
    inputs.check_questions(options, task)
    reserve = inputs.load_reserve(options, task)

    stored_files = inputs.store_data_files(options)
    is_shared = options.quantize_on or options.evaluate_on
    job = Job(
        plan=inputs.share_inputs(options, stored_files) if is_shared else options,
        upstream=options.model,
        upstream_options={name: getattr(options, name) for name in CHANGED_BY_SHARING},
        stored_files=stored_files,
        production=last_move.version if last_move else None,
        last_move=last_move,
    )

    # Snapshot, quantize unless a candidate is given, and upload.
    if options.candidate is not None:
        candidates = import_stage(job.plan)
    elif options.quantize_on:
        candidates = quantize_remotely(options.quantize_on, job)
    else:
        candidates = quantize_stage(job.plan)

    # Launch, reload, evaluate, gate, go on with the reserve, measure W4A4 and store.
    if options.evaluate_on:
        key = evaluate_remotely(options.evaluate_on, job, candidates)
    else:
        key = evaluate_stage(job, task, reserve, candidates)

    result = lookups.read_result(options, key)
    has_passed = result.verdict.outcome == "pass"
    move = storage.promote_candidate(job, key, result) if has_passed and options.promote else None
    outcome = storage.finish_release(options, key, result, move)
    if not has_passed:
        raise RejectedError(outcome)
    return outcome
