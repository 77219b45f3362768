"""Runs a release's stage on another worker. The two share nothing but the store."""

from pathlib import Path
from typing import Any, Literal

from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from pydantic import BaseModel

from nibbleflow.checkpoint.verify import manifest_for
from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.registry.documents import fresh_key
from nibbleflow.registry.inputs import share_file
from nibbleflow.registry.names import check_name
from nibbleflow.registry.promotion import promote
from nibbleflow.registry.registry import Registry
from nibbleflow.tasks.plan import FILES, Candidates, Plan
from nibbleflow.tasks.policy import stage

POLL_SECONDS = 2
JOBS = "jobs"


class Job(BaseModel):
    """Each stage fills in its part."""

    format_version: Literal[1] = 1
    plan: Plan
    upstream: str  # the model as it was named, which the plan may name by a copy in the store
    production: str | None
    candidates: Candidates | None = None
    result: tuple[str, str] | None = None  # the version put forward, and the name of its result


@stage("share inputs", retry=True)
def share_inputs(plan: Plan) -> Plan:
    """Puts into the store what only this host can see."""
    registry, shared = plan.registry, {}
    for field in FILES:
        if (where := getattr(plan, field)) and Path(where).is_absolute() and Path(where).is_file():
            shared[field] = share_file(registry, plan.name, Path(where))
    if (folder := Path(plan.model)).is_dir():
        name, manifest = f"{plan.name[:90]}.source", manifest_for(folder)
        registry.push(folder, name, manifest)
        promote(registry, name, manifest.version, "latest", f"the source of {plan.name}")  # so gc keeps it
        shared["model"] = f"{name}@{manifest.version}"
    return plan.model_copy(update=shared)


def run_elsewhere(deployment: str, job: Job) -> Job:
    store, name, key = job.plan.registry.url, job.plan.name, fresh_key()
    write_job(store, name, key, job)
    try:
        run: Any = run_deployment(
            deployment, parameters={"store": store, "name": name, "job": key}, poll_interval=POLL_SECONDS
        )
    except (ObjectNotFound, ValueError):
        raise UsageError(
            f"Prefect's server has no deployment {deployment!r}. Name one as FLOW/DEPLOYMENT."
        ) from None
    if (state := run.state) and not state.is_completed():
        raise NibbleflowError(f"The run of {deployment} ended as {state.name}. {state.message or ''}")
    return read_job(store, name, key)


@stage("write job", retry=True)
def write_job(store: str, name: str, key: str, job: Job) -> None:
    Registry(store).documents(name, JOBS).write(key, job)


@stage("read job", retry=True)
def read_job(store: str, name: str, key: str) -> Job:
    job = Registry(store).documents(name, JOBS).require(check_name(key, "job"), Job)
    return job.model_copy(update={"plan": job.plan.model_copy(update={"store": store})})
