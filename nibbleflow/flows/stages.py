"""The two heavy stages of a release, here or as deployments that other work pools run."""

from prefect import flow

from nibbleflow.errors import UsageError
from nibbleflow.evaluate.task import EvalTask
from nibbleflow.tasks import assessment, checkpoints, evaluation, handover, storage
from nibbleflow.tasks.handover import Job


def quantized(job: Job) -> Job:
    return job.model_copy(update={"candidates": checkpoints.make_candidates(job.plan)})


def evaluated(job: Job, task: EvalTask) -> Job:
    if not job.candidates:
        raise UsageError(
            "Nothing has been quantized. quantize_on must name a deployment of the quantize flow."
        )
    results = assessment.assess(job.plan, task, job.candidates, job.production)
    for result in results:
        result.parameters["model"] = job.upstream
    return job.model_copy(update={"result": storage.store_results(job.plan, job.candidates, results)})


@flow(name="quantize", flow_run_name="quantize-{name}", persist_result=False)
def quantize(store: str, name: str, job: str) -> None:
    """A release's first stage, which the release flow starts.

    Args:
        store: A folder or s3://BUCKET/PREFIX.
        name: The model's name in it.
        job: The record there that says what to do.
    """
    handover.write_job(store, name, job, quantized(handover.read_job(store, name, job)))


@flow(name="evaluate", flow_run_name="evaluate-{name}", persist_result=False)
def evaluate(store: str, name: str, job: str) -> None:
    """A release's second stage, which the release flow starts.

    Args:
        store: A folder or s3://BUCKET/PREFIX.
        name: The model's name in it.
        job: The record there that says what to do.
    """
    given = handover.read_job(store, name, job)
    handover.write_job(store, name, job, evaluated(given, evaluation.load_task(given.plan)))
