"""Runs a deployment and waits for it, but not for a worker that does not exist."""

import logging
import os
import time
from contextlib import suppress
from typing import Any
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.objects import FlowRun, WorkerStatus, WorkQueueStatus
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound, PrefectException
from prefect.states import Cancelled, Cancelling

from nibbleflow.errors import NibbleflowError, UsageError

log = logging.getLogger(__name__)
POLL_SECONDS = 2
REMINDER_SECONDS = 300
WORKER_WAIT = "NIBBLEFLOW_WORKER_WAIT_SECONDS"
DEFAULT_WORKER_WAIT_SECONDS = 60
START_SECONDS = 24 * 3600  # in a pool whose workers are all busy
LOST_WORKER_SECONDS = 1800  # a stage that has started may outlive its worker, as a Kubernetes job does


def find_deployment(deployment: str) -> UUID:
    """Return the id of a deployment that is named as FLOW/DEPLOYMENT or by that id."""
    with get_client(sync_client=True) as client:
        try:
            if "/" in deployment:
                return client.read_deployment_by_name(deployment).id
            return client.read_deployment(UUID(deployment)).id
        except (ObjectNotFound, ValueError):
            raise UsageError(
                f"Prefect's server has no deployment {deployment!r}. Name one as FLOW/DEPLOYMENT."
            ) from None


def run_to_completion(deployment: str, parameters: dict[str, Any]) -> None:
    """Run a deployment, and raise unless it completes. If the wait ends first, the run is cancelled."""
    started: Any = run_deployment(find_deployment(deployment), parameters=parameters, timeout=0)
    with get_client(sync_client=True) as client:
        try:
            run = _await_end(client, deployment, started.id)
        except BaseException:
            _cancel(client, started.id)
            raise
    if run.state and not run.state.is_completed():
        raise NibbleflowError(f"The run of {deployment} ended as {run.state.name}. {run.state.message or ''}")


def _await_end(client: SyncPrefectClient, deployment: str, run_id: UUID) -> FlowRun:
    worker_wait_seconds = _worker_wait_seconds()
    began = time.monotonic()
    last_served = began
    next_reminder = began
    while True:
        run = client.read_flow_run(run_id)
        if not run.state or run.state.is_final():
            return run
        now = time.monotonic()
        is_queued = run.state.is_scheduled()
        obstacle = _find_obstacle(client, run, is_queued)
        if not obstacle:
            last_served = now
        elif now - last_served > (worker_wait_seconds if is_queued else LOST_WORKER_SECONDS):
            raise NibbleflowError(
                f"The run of {deployment} was given up after {now - last_served:.0f} s, because {obstacle}."
            )
        if not run.start_time and now - began > START_SECONDS:
            raise NibbleflowError(
                f"The run of {deployment} did not start within a day in the work pool {run.work_pool_name}."
            )
        if now >= next_reminder:
            state = obstacle or f"it is {run.state.name} in the work pool {run.work_pool_name}"
            log.info("Waiting for the run %s of %s: %s", run.name, deployment, state)
            next_reminder = now + REMINDER_SECONDS
        time.sleep(POLL_SECONDS)


def _worker_wait_seconds() -> int:
    value = os.environ.get(WORKER_WAIT) or str(DEFAULT_WORKER_WAIT_SECONDS)
    if not value.isdecimal():
        raise UsageError(f"{WORKER_WAIT} must be a whole number, not {value!r}.")
    return int(value)


def _find_obstacle(client: SyncPrefectClient, run: FlowRun, is_queued: bool) -> str | None:
    """Say why no worker attends to a run, or return None if one does or none is needed."""
    if not run.work_pool_name:
        assert run.deployment_id is not None
        is_served = client.read_deployment(run.deployment_id).status == "READY"
        return None if is_served else "it has no work pool, and no process serves it"
    pool = client.read_work_pool(run.work_pool_name)
    if is_queued and pool.is_paused:
        return f"the work pool {pool.name} is paused"
    if pool.is_push_pool or pool.is_managed_pool:
        return None
    workers = client.read_workers_for_work_pool(pool.name)
    if not any(worker.status == WorkerStatus.ONLINE for worker in workers):
        return f"the work pool {pool.name} has no worker. Start one: prefect worker start --pool {pool.name}"
    if is_queued and run.work_queue_id:
        queue = client.read_work_queue(run.work_queue_id)
        if queue.is_paused:
            return f"the queue {queue.name} of the work pool {pool.name} is paused"
        if queue.status == WorkQueueStatus.NOT_READY:
            return f"no worker of the work pool {pool.name} takes runs from its queue {queue.name}"
    return None


def _cancel(client: SyncPrefectClient, run_id: UUID) -> None:
    """Cancel a run that nobody waits for any more, or a later worker would still carry it out."""
    with suppress(PrefectException, httpx.HTTPError):  # the error that ended the wait matters more
        state = client.read_flow_run(run_id).state
        if state and not state.is_final():
            client.set_flow_run_state(run_id, Cancelled() if state.is_scheduled() else Cancelling())
