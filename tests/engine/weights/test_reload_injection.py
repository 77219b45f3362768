"""A failure at any point of a reload leaves the old weights serving, or stops the engine."""

import os
import sys
from itertools import count

import httpx
import pytest

from nibbleflow.engine import reload
from nibbleflow.engine.runner import ModelRunner
from nibbleflow.engine.weights import arena, reader, writer
from nibbleflow.engine.weights.layout import STRIPE_BYTES
from tests.support.driver import Driver, random_tokens
from tests.support.models import copy_of, flip_byte
from tests.support.services import answers, eventually, free_port, running

# Each is broken at its first call in a reload, then at its second, and so on; with how often it is called.
FAILURE_POINTS = {
    "fetch": (reload, "find_model", 1),
    "inspect": (reload, "open_checkpoint", 1),
    "read a block": (reader.CheckpointFiles, "record", 5),
    "pack a unit": (writer.ImageWriter, "write", 5),
    "verify the staged values": (writer.ImageWriter, "take_faults", 1),
    "sum the staged and the live bytes": (arena.Arena, "_stripe_sums", 2),
    "swap a chunk": (arena.Arena, "_copy", 9),
    "canary": (ModelRunner, "canary", 1),
}


@pytest.fixture
def in_small_pieces(monkeypatch):
    monkeypatch.setattr("nibbleflow.engine.weights.plan.UNIT_BYTES", 50_000)
    for module in ("plan", "reader"):
        monkeypatch.setattr(f"nibbleflow.engine.weights.{module}.HASH_BLOCK", 1 << 16)


@pytest.fixture
def pair(tiny, tmp_path, placement, in_small_pieces, monkeypatch):
    """An engine on A, whose arena is several chunks with a shorter last one, and the folder of B."""
    a, b = (copy_of(tiny("qwen3_moe", seed, nvfp4=True), tmp_path / str(seed)) for seed in (0, 1))
    driver = Driver(a, max_running_requests=2, **placement)
    stripes = driver.engine.info["weight_bytes"] // STRIPE_BYTES
    monkeypatch.setattr(arena, "CHUNK_BYTES", (stripes // 4 + 1) * STRIPE_BYTES)
    return driver, b


def on_call(patch, owner, name, number, damage):
    """Run `damage` after that call has done its work. Return a list that says whether it ran."""
    original = getattr(owner, name)
    calls = count()
    fired = []

    def wrapper(*arguments, **options):
        result = original(*arguments, **options)
        if next(calls) == number:
            fired.append(True)
            damage(*arguments)
        return result

    patch.setattr(owner, name, wrapper)
    return fired


def explode(*_, **__):
    raise RuntimeError("injected")


def tear(_, target, source):
    target[len(target) // 2 :] = 0xEE
    explode()


@pytest.mark.parametrize("failure_point", FAILURE_POINTS)
def test_a_failure_at_each_phase_and_each_chunk(pair, failure_point, monkeypatch):
    driver, b = pair
    owner, name, min_calls = FAILURE_POINTS[failure_point]
    before = (driver.signature(), driver.checksum(), dict(driver.engine.info))
    for number in count():
        with monkeypatch.context() as patch:
            fired = on_call(patch, owner, name, number, tear if name == "_copy" else explode)
            reply = driver.reload(b)
        if not fired:
            break
        assert not reply.success and "RuntimeError: injected" in reply.message
        assert (driver.signature(), driver.checksum(), driver.engine.info) == before
    assert number >= min_calls and reply.success and driver.signature() != before[0]


def test_a_bit_that_flips_on_its_way_into_the_arena_is_caught(pair, monkeypatch):
    driver, b = pair
    before = driver.checksum()
    for chunk in range(len(driver.engine.backend.arena.live.buffer.split(arena.CHUNK_BYTES))):
        with monkeypatch.context() as patch:
            on_call(patch, arena.Arena, "_copy", 3 * chunk + 1, lambda _, live, new: live[-5].bitwise_xor_(4))
            assert "live weights differ from the staged ones" in driver.reload(b).message
        assert driver.checksum() == before


def test_a_file_that_is_rewritten_while_it_is_read(pair, monkeypatch):
    driver, b = pair
    before = driver.checksum()
    on_call(monkeypatch, writer.ImageWriter, "write", 1, lambda *_: flip_byte(b / "model.safetensors"))
    assert "changed while it was being read" in driver.reload(b).message
    assert driver.checksum() == before


def test_a_file_that_is_truncated_while_it_is_read(pair, monkeypatch):
    driver, b = pair
    on_call(
        monkeypatch,
        reader.CheckpointFiles,
        "__init__",
        0,
        lambda *_: os.truncate(b / "model.safetensors", 99_999),
    )
    assert "changed while it was being read" in driver.reload(b).message


def test_reading_without_helper_processes(tiny, monkeypatch):
    expected = Driver(tiny(seed=1))
    monkeypatch.setattr(reader, "POOL_SUPPORTED", False)
    driver = Driver(tiny())
    assert driver.reload(tiny(seed=1)).details["weight_version"] == expected.engine.info["weight_version"]
    assert driver.checksum() == expected.checksum()


def test_reading_processes_that_die_are_replaced(pair, monkeypatch):
    def kill(*_):
        for process in driver.engine.backend.arena._packer._reader._pool._processes:
            process.kill()
            process.wait()

    driver, b = pair
    on_call(monkeypatch, reader.CheckpointFiles, "read_request", 0, kill)
    assert "has died" in driver.reload(b).message
    kill()
    with monkeypatch.context() as patch:
        patch.setattr("subprocess.Popen", explode)
        assert not driver.reload(b).success
    assert driver.reload(b).success


def test_a_retracted_request_carries_on_after_a_failed_commit(tiny, device, monkeypatch):
    driver = Driver(tiny(), device)
    prompt = random_tokens(30)
    request = driver.begin(prompt, 20)
    version = driver.engine.info["weight_version"]
    driver.call("pause", mode="retract")
    so_far = list(driver.outputs[request].tokens)
    on_call(monkeypatch, ModelRunner, "canary", 0, explode)
    assert not driver.reload(tiny(seed=1)).success and driver.outputs[request].tokens == so_far
    driver.call("continue")
    output = driver.result(request)
    assert (len(output.tokens), output.finished.weight_version) == (20, version)


BREAK_THE_WORKER = """
import sys
if "nibbleflow.engine.worker" in sys.orig_argv:
    from nibbleflow.engine.weights.arena import Arena
    Arena._copy = lambda self, target, source: target.fill_(1)
"""


def test_a_fault_that_cannot_be_undone_makes_health_fail(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BREAK_THE_WORKER)
    port = free_port()
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    url = f"http://127.0.0.1:{port}"
    flags = [f"--model={tiny()}", f"--port={port}", "--device=cpu"]
    with running(
        [sys.executable, "-m", "nibbleflow", "serve", *flags], tmp_path / "log", PYTHONPATH=path
    ) as server:
        eventually(lambda: answers(f"{url}/health"))
        body = {"model_path": str(tiny(seed=1))}
        reply = httpx.post(f"{url}/update_weights_from_disk", json=body, trust_env=False)
        assert reply.status_code == 503 and "could not be undone" in reply.text
        assert not answers(f"{url}/health") and server.wait(20) == 1
