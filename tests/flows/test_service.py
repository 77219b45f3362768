"""The deployments, run by real workers of a real Prefect server, over S3."""

import json
import os
import select
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.deployments import run_deployment

from nibbleflow.checkpoint.verify import manifest_for
from nibbleflow.client.gpu_lock import gpu_lock
from nibbleflow.flows.local import PREFECT, create_pool
from nibbleflow.registry.registry import Registry
from tests.support.models import copy_of, editing_tensors
from tests.support.questions import sums, write_jsonl
from tests.support.scripted import serving
from tests.support.services import QUICK_POLLS, WITH_PREFECT, eventually, processes_naming, running

pytestmark = WITH_PREFECT
SHORT = {"num_shots": 0, "max_new_tokens": 4, "margin": 100, "device": "cpu"}


def test_a_pool_is_made_though_the_servers_database_is_busy_at_first():
    statuses = [201, 503]
    with serving(lambda *_: (statuses.pop(), {})) as url:
        create_pool(url, "evaluators")
    assert not statuses


def deployment(api, flow):
    return f"/deployments/{api.get(f'/deployments/name/{flow}/default').json()['id']}"


def test_two_workers_release_and_a_scheduled_nightly_catches_a_planted_regression(
    api, prefect, service, bucket, tiny, tmp_path
):
    store = f"s3://{bucket.name}/team"
    elsewhere = tmp_path / "elsewhere"
    create_pool(prefect, "evaluators")
    api.patch(deployment(api, "evaluate"), json={"work_pool_name": "evaluators"}).raise_for_status()
    questions = write_jsonl(tmp_path / "q.jsonl", sums(0, 6))
    parameters = {"model": str(tiny()), "name": "m", "store": store, "dataset": str(questions), **SHORT}
    parameters["evaluate_on"] = "evaluate/default"
    worker = [*PREFECT, "worker", "start", "--pool", "evaluators", "--install-policy", "never"]
    own = {name: str(elsewhere / name) for name in ("NIBBLEFLOW_HOME", "HF_HOME", "PREFECT_HOME")}
    with running(worker, tmp_path / "log", **QUICK_POLLS, **own):
        command = ["deployment", "run", "release/default", "--params", json.dumps(parameters), "--watch"]
        done = subprocess.run([*PREFECT, *command, "--watch-interval", "1"], capture_output=True, text=True)
    logs = (service[1] / "log").read_text(), (tmp_path / "log").read_text()
    assert done.returncode == 0, "\n".join([done.stdout, done.stderr, *logs])
    assert [("Quantizing with" in log, "engine: Ready" in log) for log in logs] == [
        (True, False),
        (False, True),
    ]
    assert str(tiny()) not in logs[1] and len(list(elsewhere.glob("*/checkpoints/*/config.json"))) == 2
    questions.unlink()  # from here on only the bucket has them

    registry = Registry(store)
    registry.pull("m", registry.resolve("m", "production"), tmp_path / "good")
    with editing_tensors(bad := copy_of(tmp_path / "good", tmp_path / "bad")) as tensors:
        tensors["model.norm.weight"] *= -3
    registry.push(bad, "m", manifest := manifest_for(bad))
    forced = {"reference": f"m@{manifest.version}", "force": True, "reason": "planted", "store": store}
    assert run_deployment("promote/default", parameters=forced, poll_interval=1).state.is_completed()

    notices = []
    with serving(lambda path, body, _: notices.append(body) or (200, {})) as url:
        hook = {"url": url + "/{{token}}", "json_data": {"text": "{{subject}}: {{body}}"}}
        CustomWebhookNotificationBlock(name="team", secrets={"token": "h00k"}, **hook).save(
            "team", overwrite=True
        )
        tonight = {"store": store, "notify": "custom-webhook/team", "device": "cpu"}
        schedule = {"schedule": {"interval": 86_400, "anchor_date": soon()}, "parameters": tonight}
        api.post(deployment(api, "nightly") + "/schedules", json=[schedule]).raise_for_status()
        api.patch(deployment(api, "nightly"), json={"description": "touched"})  # wakes the quicker scheduler
        failed = {
            "flows": {"name": {"any_": ["nightly"]}},
            "flow_runs": {"state": {"type": {"any_": ["FAILED"]}}},
        }
        (run,) = eventually(
            lambda: [
                r for r in api.post("/flow_runs/filter", json=failed).json() if r["parameters"] == tonight
            ],
            120,
        )
    assert run["auto_scheduled"] and "m: regression" in run["state"]["message"]
    assert len(notices) == 1 and notices[0]["text"].startswith("nibbleflow: m regression")
    assert "Regression" in bucket.Object("team/models/m/nights/trend.html").get()["Body"].read().decode()

    recorded = [api.post(f"/{kind}/filter").text for kind in ("flow_runs", "logs", "artifacts")]
    assert "[Open the report](http://127.0.0.1" in recorded[2]
    assert "X-Amz-" not in recorded[2] and "The verdict on m@" in logs[0]
    recorded += [(service[1] / "log").read_text(), *logs]
    recorded += [entry.get()["Body"].read().decode("latin-1") for entry in bucket.objects.all()]
    assert not [
        secret for secret in ("h00k", os.environ["AWS_SECRET_ACCESS_KEY"]) if secret in "".join(recorded)
    ]


def soon():
    return (datetime.now(UTC) + timedelta(seconds=10)).isoformat()


@pytest.mark.parametrize("ending", ["cancel", "kill"])
def test_a_run_that_is_ended_leaves_no_engine(api, tiny, tmp_path, ending):
    source = copy_of(tiny(), tmp_path / "source")
    parameters = {
        "model": str(source),
        "name": "m",
        "store": str(tmp_path / "store"),
        "recipe": "max",
        **SHORT,
    }
    parameters |= {"dataset": "word-problems", "max_new_tokens": 800, "calibration_tokens": 50}
    run = run_deployment("release/default", parameters=parameters, timeout=0)
    (engine,) = eventually(lambda: processes_naming(f"--model-path={source}"), 120)
    family = [engine, *eventually(engine.children)]
    if ending == "kill":
        engine.parent().kill()
    else:
        api.post(f"/flow_runs/{run.id}/set_state", json={"state": {"type": "CANCELLING"}}).raise_for_status()
    eventually(lambda: not any(process.is_running() and process.status() != "zombie" for process in family))
    expected = "CRASHED" if ending == "kill" else "CANCELLED"
    eventually(lambda: api.get(f"/flow_runs/{run.id}").json()["state_type"] == expected)


def test_the_gpu_is_held_by_one_process_and_freed_by_its_death(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", str(tmp_path))
    script = "from nibbleflow.client.gpu_lock import *\nwith gpu_lock(): print('held', flush=True); input()"
    with gpu_lock():
        other = subprocess.Popen(
            [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert not select.select([other.stdout], [], [], 1)[0]
    assert other.stdout.readline() == b"held\n"
    other.kill()
    with gpu_lock():
        assert other.wait() == -9
