"""What a real Prefect server records of a release: its steps, their names and what each one used."""

import threading

import pytest

from nibbleflow.checkpoint.verify import manifest_for
from nibbleflow.errors import UnreachableError
from nibbleflow.evaluate import run
from nibbleflow.flows.release import release
from nibbleflow.registry.promotion import promote
from nibbleflow.registry.registry import Registry
from tests.support.plans import planned_actions
from tests.support.services import WITH_PREFECT, eventually

pytestmark = WITH_PREFECT
SHORT = {"dataset": "word-problems", "num_shots": 0, "num_questions": 4, "max_new_tokens": 4, "device": "cpu"}
LAX = {"margin": 100, "max_kl": 100}


def candidate_steps(recipe, engine_came_from):
    candidate = f"candidate {recipe}"
    inputs = {"snapshot source", "load calibration"}
    model = {"load questions", f"upload {candidate}"}
    references = {"find production", "snapshot source", "evaluate source"}
    references |= {"read manifest of production", "evaluate production"}
    return {
        f"find {candidate}": inputs,
        f"quantize {candidate}": inputs,
        f"upload {candidate}": {*inputs, f"quantize {candidate}"},
        f"find evaluation of {candidate}": model,
        f"pull {candidate}": {f"upload {candidate}"},
        f"reload {candidate}": {f"pull {candidate}", engine_came_from},
        f"evaluate {candidate}": {*model, f"reload {candidate}"},
        f"store evaluation of {candidate}": {*model, f"evaluate {candidate}"},
        f"gate {candidate}": {*references, f"upload {candidate}", f"evaluate {candidate}"},
        f"read format of {candidate}": {f"upload {candidate}"},
        **reference_steps(f"{candidate} in W4A4", f"upload {candidate}", questions=()),
        f"record W4A4 of {candidate}": {f"gate {candidate}", f"evaluate {candidate} in W4A4"},
    }


def reference_steps(role, origin, questions=("load questions",)):
    return {
        f"find evaluation of {role}": {*questions, origin},
        f"pull {role}": {origin},
        f"launch {role}": {f"pull {role}"},
        f"evaluate {role}": {*questions, origin, f"launch {role}"},
        f"store evaluation of {role}": {*questions, origin, f"evaluate {role}"},
    }


EXPECTED = {
    "check store": set(),
    "find production": set(),
    "load questions": set(),
    "check questions": {"load questions"},
    "load reserve": {"load questions"},
    "store data files": set(),
    "load calibration": set(),
    "snapshot source": set(),
    "read manifest of production": {"find production"},
    **reference_steps("source", "snapshot source"),
    **reference_steps("production", "read manifest of production"),
    **candidate_steps("max", "launch production"),
    **candidate_steps("gptq", "reload candidate max"),
    "store results": {
        "snapshot source",
        *(
            f"{step} candidate {recipe}"
            for step in ("upload", "record W4A4 of")
            for recipe in ("max", "gptq")
        ),
    },
    "read result": {"store results"},
    "promote candidate gptq": {"find production", "store results", "read result"},
    "finish release": {"store results", "read result", "promote candidate gptq"},
}


def recorded_runs(api, flow_run_name):
    """Task runs reach the server as events, a moment after they end."""

    def completed():
        query = {"flow_runs": {"name": {"any_": [flow_run_name]}}}
        runs = api.post("/task_runs/filter", json=query).json()
        has_ended = "finish release" in [task_run["name"] for task_run in runs]
        return has_ended and all(task_run["state_type"] == "COMPLETED" for task_run in runs) and runs

    return eventually(completed)


def graph_of(runs):
    names = {task_run["id"]: task_run["name"] for task_run in runs}
    return {
        task_run["name"]: {names[edge["id"]] for edges in task_run["task_inputs"].values() for edge in edges}
        for task_run in runs
    }


def test_the_graph_of_a_release_with_two_recipes(api, tiny, tmp_path, monkeypatch):
    store = str(tmp_path / "store")
    registry = Registry(store)
    production = tiny(nvfp4=True)
    registry.push(production, "graph", manifest_for(production))
    promote(registry, "graph", manifest_for(production).version, "production", "to reload from")

    # No upload ends before the source's evaluation begins, so the release would hang if it waited for one.
    is_evaluating = threading.Event()
    evaluate = run.evaluate
    upload_draft = Registry.upload_draft
    publish = Registry.publish
    outages = [UnreachableError("The store is down.")]

    def announced_evaluate(*arguments):
        is_evaluating.set()
        return evaluate(*arguments)

    def slow_upload(*arguments, **options):
        assert is_evaluating.wait(120), "the flow waited for an upload"
        upload_draft(*arguments, **options)

    def unreliable_publish(*arguments):
        if outages:
            raise outages.pop()
        publish(*arguments)

    monkeypatch.setattr(run, "evaluate", announced_evaluate)
    monkeypatch.setattr(Registry, "upload_draft", slow_upload)
    monkeypatch.setattr(Registry, "publish", unreliable_publish)
    outcome = release(
        str(tiny()), "graph", store=store, recipe="max,gptq", calibration_tokens=1000, **SHORT, **LAX
    )

    # A dry run names the costly steps as the flow does, and finds them all under the flow's keys.
    costly = [name for name in EXPECTED if name.startswith(("quantize ", "evaluate "))]
    assert planned_actions(outcome.result.parameters) == dict.fromkeys(costly, "reuse")

    runs = recorded_runs(api, "release-graph")
    assert graph_of(runs) == EXPECTED
    assert len(runs) == len(EXPECTED)

    # The outage came after a result had been written, and the retry did not write a second one.
    assert {task_run["name"]: task_run["run_count"] for task_run in runs if task_run["run_count"] > 1} == {
        "store results": 2
    }
    for candidate in outcome.result.rivals:
        assert len(registry.results("graph", candidate.version).names()) == 1


def test_a_step_cannot_call_another(prefect):
    from nibbleflow.flows.definition import flow
    from nibbleflow.options.common import StoreOptions
    from nibbleflow.tasks.step import step

    @step("inner", retry=True)
    def inner():
        pass

    @step("outer", retry=True)
    def outer():
        inner()

    @flow("nested")
    def nested(options: StoreOptions):
        outer()

    with pytest.raises(RuntimeError, match="would multiply their retries"):
        nested()
