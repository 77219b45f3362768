"""Releasing and resuming memory: graphs stay valid, and lost weights are never served."""

from types import SimpleNamespace

import httpx
import psutil
import pytest

from tests.support.driver import Driver, random_tokens
from tests.support.models import copy_of, editing_tensors, write_model

ALL = ["weights", "kv_cache", "cuda_graph"]
SAVER = {"enable_memory_saver": True}


def is_waiting(driver, request):
    return not any(driver.engine.step() for _ in range(3)) and not driver.outputs[request].tokens


def test_requests_wait_until_memory_and_weights_are_back(tiny, tmp_path, placement):
    a, b = tiny("qwen3_moe", 0, True), tiny("qwen3_moe", 1, True)
    with editing_tensors(copy_of(b, tmp_path / "bad")) as tensors:
        tensors["model.norm.weight"].fill_(3e38)  # which only the canary notices
    cold = Driver(b, **placement)
    driver = Driver(a, **placement, **SAVER, enable_return_routed_experts=True)
    driver.signature(3)
    assert all(driver.call("release_memory", tags=ALL).success for _ in range(2))
    request = driver.submit(random_tokens(20), 4)
    assert "is released" in driver.reload(b).message and "is released" in driver.call("checksum").message

    assert all(driver.call("resume_memory", tags=["weights"]).success for _ in range(2))
    assert "Send all of them" in driver.reload(b, partial=True).message
    refused = driver.reload(tmp_path / "bad")
    assert "NaN or infinite" in refused.message and "still serving" not in refused.message
    assert not driver.engine.load.has_weights
    assert driver.reload(b).success and is_waiting(driver, request)

    driver.call("resume_memory", tags=ALL)
    assert driver.result(request).tokens == cold.generate([random_tokens(20)], 4)[0].tokens
    assert (driver.checksum(), driver.signature(3)) == (cold.checksum(), cold.signature(3))


@pytest.mark.parametrize(
    ("tags", "has_backup", "keeps_weights"),
    [(ALL, True, True), (["kv_cache"], False, True), (ALL, False, False)],
)
def test_weights_survive_only_in_a_backup_or_in_place(tiny, tags, has_backup, keeps_weights, device):
    driver = Driver(tiny("qwen2", 0, True), device, **SAVER, enable_weights_cpu_backup=has_backup)
    (before,) = driver.generate([random_tokens(40)], 4, logprobs=True)  # and it is now in the prefix cache
    driver.call("release_memory", tags=tags)
    driver.call("resume_memory", tags=tags)
    request = driver.submit(random_tokens(40), 4, logprobs=True)
    if keeps_weights:
        assert driver.result(request).logprobs == before.logprobs
    else:
        assert is_waiting(driver, request)


def test_memory_is_not_released_under_running_requests(tiny):
    driver = Driver(tiny(), **SAVER)
    request = driver.begin(random_tokens(9), 60)
    assert "1 requests are running" in driver.call("release_memory", tags=ALL).message
    driver.call("pause", mode="retract")
    assert driver.call("release_memory", tags=["kv_cache"]).success
    driver.call("continue")
    driver.call("resume_memory", tags=ALL)
    assert driver.result(request).tokens == Driver(tiny()).generate([random_tokens(9)], 60)[0].tokens


def test_a_cpu_engine_gives_its_weights_back(tmp_path):
    driver = Driver(write_model(tmp_path, vocab_size=100_000), **SAVER)
    before = psutil.Process().memory_info().rss
    driver.call("release_memory", tags=ALL)
    assert before - psutil.Process().memory_info().rss > 0.9 * driver.engine.info["weight_bytes"]


@pytest.mark.xdist_group("training")
def test_two_ranks_release_and_resume(two_ranks):
    two_ranks.client.release_memory()
    health = two_ranks.http.get("/health_generate").json()
    assert (health["released_memory"], health["needs_weights"]) == (["kv_cache", "weights"], True)
    two_ranks.client.resume_memory("weights")
    two_ranks.client.push(two_ranks.tensors(1), "new")
    two_ranks.client.resume_memory()
    assert two_ranks.client.generate([[1]], {"max_new_tokens": 1}) and two_ranks.holds(1, "new")


@pytest.mark.gpu
def test_a_resume_that_finds_no_room_can_be_repeated(tiny, monkeypatch):
    from cuda.bindings import driver as cuda

    driver = Driver(tiny("qwen2", 0, True), "cuda", **SAVER, enable_weights_cpu_backup=True)
    expected = driver.signature()
    driver.call("release_memory", tags=ALL)
    outcomes = iter([cuda.cuMemCreate, lambda *_: (cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None)])
    with monkeypatch.context() as patch:
        patch.setattr(cuda, "cuMemCreate", lambda *arguments: next(outcomes)(*arguments))
        assert "no room" in driver.call("resume_memory", tags=ALL).message
    assert driver.call("resume_memory", tags=ALL).success and driver.signature() == expected


def test_a_release_whose_backup_finds_no_room_changes_nothing(tiny, monkeypatch):
    driver = Driver(tiny(), **SAVER, enable_weights_cpu_backup=True)
    expected = driver.signature()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=0))
    assert "A backup of the weights" in driver.call("release_memory", tags=ALL).message
    assert driver.signature() == expected


@pytest.mark.xdist_group("training")
def test_a_queued_release_is_dropped_when_its_caller_leaves(two_ranks):
    two_ranks.http.post("/begin_weight_update")
    with pytest.raises(httpx.ReadTimeout):
        two_ranks.http.post("/release_memory_occupation", timeout=0.5)
    two_ranks.client.is_healthy()
    two_ranks.http.post("/end_weight_update")
    assert two_ranks.holds(0, "old")
