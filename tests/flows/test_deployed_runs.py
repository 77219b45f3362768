"""Runs that a real Prefect server holds while no worker is there."""

from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import WorkPoolUpdate
from prefect.client.schemas.filters import DeploymentFilter
from prefect.flow_engine import run_flow
from prefect.states import Scheduled

from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.flows import deployed_runs
from nibbleflow.flows.local import create_pool
from nibbleflow.flows.nightly import nightly
from nibbleflow.flows.release import release
from tests.support.services import WITH_PREFECT

pytestmark = WITH_PREFECT


@pytest.fixture
def client(prefect, monkeypatch):
    monkeypatch.setenv("NIBBLEFLOW_WORKER_WAIT_SECONDS", "0")
    monkeypatch.setattr(deployed_runs, "POLL_SECONDS", 0.1)
    with get_client(sync_client=True) as client:
        yield client


@pytest.fixture
def pool(prefect):
    create_pool(prefect, name := f"pool-{uuid4().hex[:8]}")
    return name


def deploy(client, flow, pool):
    """Deploy a flow under the name of its pool, and return the deployment's id."""
    return client.create_deployment(client.create_flow_from_name(flow), name=pool, work_pool_name=pool)


def test_a_stage_in_a_pool_without_a_worker_fails_the_release(client, pool, tiny, tmp_path):
    deployment = deploy(client, "quantize", pool)
    options = {"store": str(tmp_path / "store"), "dataset": "word-problems", "num_shots": 0, "device": "cpu"}
    with pytest.raises(NibbleflowError, match=f"the work pool {pool} has no worker"):
        release(str(tiny()), "m", quantize_on=f"quantize/{pool}", **options)
    (stage,) = client.read_flow_runs(deployment_filter=DeploymentFilter(id={"any_": [deployment]}))
    assert stage.state.is_cancelled()  # or a later worker would quantize for nobody

    with pytest.raises(UsageError, match="no deployment 'evaluate/misspelt'"):
        release(str(tiny()), "m", quantize_on=f"quantize/{pool}", evaluate_on="evaluate/misspelt", **options)


def test_a_worker_that_cannot_take_the_run_is_no_better(client, pool, monkeypatch):
    deploy(client, "quantize", pool)
    client.send_worker_heartbeat(pool, "a worker of another queue")
    with pytest.raises(NibbleflowError, match=f"no worker of the work pool {pool} takes runs from its queue"):
        deployed_runs.run_to_completion(f"quantize/{pool}", {})

    client.update_work_pool(pool, WorkPoolUpdate(is_paused=True))
    with pytest.raises(NibbleflowError, match=f"the work pool {pool} is paused"):
        deployed_runs.run_to_completion(f"quantize/{pool}", {})


def test_of_the_nights_that_were_missed_only_the_last_is_run(client, pool, tmp_path):
    deployment = deploy(client, "nightly", pool)
    store = str(tmp_path / "store")
    runs = [
        client.create_flow_run_from_deployment(
            deployment,
            parameters={"name": name, "store": store},
            state=Scheduled(scheduled_time=datetime.now(UTC) - timedelta(days=days_ago)),
        )
        for name, days_ago in (("other", 4), ("m", 3), ("m", 2), ("m", 1), ("m", -1))
    ]
    states = [run_flow(nightly, run, run.parameters, return_type="state") for run in runs[:-1]]
    # The store is empty, so a night that is really run fails.
    assert ["is not in the store" in (state.message or "") for state in states] == [True, False, False, True]
    assert states[1].is_completed() and states[2].is_completed()
