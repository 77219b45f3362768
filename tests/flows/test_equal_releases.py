"""Releases that do the same work at the same time."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest

from nibbleflow.flows.release import release
from nibbleflow.flows.stages import evaluate_stage
from nibbleflow.quantize import run
from nibbleflow.registry.aliases import MoveCause
from nibbleflow.registry.promotion import move
from nibbleflow.registry.registry import Registry
from tests.support.faulty import push_versions
from tests.support.questions import sums, write_jsonl
from tests.support.services import WITH_PREFECT, eventually

pytestmark = WITH_PREFECT


@pytest.mark.parametrize(
    ("second_alias", "waits_for"),
    [
        ("production", "the same release"),
        pytest.param("dev", "the same max candidate", marks=pytest.mark.slow),
    ],
)
def test_the_second_waits_and_reuses(
    prefect, scripted_engine, tiny, tmp_path, monkeypatch, caplog, second_alias, waits_for
):
    scripted_engine["knows"] = range(9)
    store = str(tmp_path / "store")
    options = {"store": store, "recipe": "max", "weight_only": True, "device": "cpu", "margin": 100}
    options |= {"dataset": str(write_jsonl(tmp_path / "q.jsonl", sums(0, 9))), "num_shots": 0}
    source = str(tiny())
    quantize = run.quantize
    builds = []
    engine_lock = threading.Lock()

    def quantize_once_the_other_waits(*arguments):
        builds.append(arguments)
        eventually(lambda: waits_for in caplog.text)
        return quantize(*arguments)

    def evaluate_in_turn(*arguments):
        with engine_lock:  # there is only one scripted engine
            return evaluate_stage(*arguments)

    monkeypatch.setattr(run, "quantize", quantize_once_the_other_waits)
    monkeypatch.setattr("nibbleflow.flows.release.evaluate_stage", evaluate_in_turn)
    with ThreadPoolExecutor(2) as pool:
        runs = [
            pool.submit(copy_context().run, release, source, "m", alias=alias, fidelity_texts=0, **options)
            for alias in ("production", second_alias)
        ]
    first, second = (future.result() for future in runs)
    assert len(builds) == 1 and first.result.version == second.result.version
    assert first.promoted and second.promoted
    assert len(Registry(store).aliases("m").history()) == len({"production", second_alias})


def test_equal_promotions_from_two_hosts_both_succeed(tmp_path):
    registry = Registry(str(tmp_path / "store"))
    (version,) = push_versions(registry, tmp_path, 1)
    both_have_looked = threading.Barrier(2, timeout=10)
    create = registry.storage.create

    def create_together(key, content):
        both_have_looked.wait()
        return create(key, content)

    registry.storage.create = create_together
    with ThreadPoolExecutor(2) as pool:
        causes = [MoveCause("a pass", evidence) for evidence in ("one result", "another")]
        moves = list(pool.map(lambda cause: move(registry, "m", "production", version, None, cause), causes))
    assert moves == registry.aliases("m").history() * 2
