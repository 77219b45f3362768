"""Lets one run stand for all those that piled up while no worker was there."""

from datetime import UTC, datetime, timedelta

from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.client.schemas.objects import StateType
from prefect.client.schemas.sorting import FlowRunSort
from prefect.context import FlowRunContext

LATE = timedelta(minutes=10)  # a run that was started by hand is skipped only if it has waited this long
ABANDONED = (StateType.CANCELLING, StateType.CANCELLED, StateType.CRASHED)


def is_superseded() -> bool:
    """Say whether this run was missed, and a later one of its deployment, with equal parameters, is due."""
    context = FlowRunContext.get()
    run = context.flow_run if context else None
    if not (run and run.deployment_id and run.expected_start_time):
        return False
    now = datetime.now(UTC)
    if not run.auto_scheduled and now - run.expected_start_time < LATE:
        return False
    with get_client(sync_client=True) as client:
        due = client.read_flow_runs(
            deployment_filter=DeploymentFilter(id={"any_": [run.deployment_id]}),
            flow_run_filter=FlowRunFilter(
                expected_start_time={"after_": run.expected_start_time, "before_": now}
            ),
            sort=FlowRunSort.EXPECTED_START_TIME_DESC,
        )
    return any(
        other.expected_start_time != run.expected_start_time
        and other.parameters == run.parameters
        and other.state_type not in ABANDONED
        for other in due
    )
