"""Runs a release's stage on another worker. The two share nothing but the store."""

from nibbleflow.errors import UsageError
from nibbleflow.flows.deployed_runs import run_to_completion
from nibbleflow.lifecycle.options import StageOptions
from nibbleflow.lifecycle.records import Job, PendingCandidates, ResultKey
from nibbleflow.registry.documents import timestamped_key
from nibbleflow.registry.registry import Registry
from nibbleflow.tasks import storage


def quantize_remotely(deployment: str, job: Job) -> PendingCandidates:
    """Have a deployment of the quantize flow make and upload the candidates."""
    candidates = _run_stage(deployment, job).candidates
    if not candidates:
        raise UsageError(
            "Nothing has been quantized. quantize_on must name a deployment of the quantize flow."
        )
    return PendingCandidates.from_uploaded(candidates)


def evaluate_remotely(deployment: str, job: Job, candidates: PendingCandidates) -> ResultKey:
    """Have a deployment of the evaluate flow judge and store the candidates."""
    key = _run_stage(deployment, job.model_copy(update={"candidates": candidates.wait()})).result
    if not key:
        raise UsageError("Nothing was evaluated. evaluate_on must name a deployment of the evaluate flow.")
    return key


def _run_stage(deployment: str, job: Job) -> Job:
    stage = StageOptions(store=Registry(job.plan.store).url, name=job.plan.name, job=timestamped_key())
    storage.write_job(stage, job)
    run_to_completion(deployment, stage.to_values())
    return storage.read_job(stage)
