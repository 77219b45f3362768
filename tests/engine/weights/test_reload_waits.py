"""No reload holds requests or later reloads without a bound, in either engine."""

import os
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import psutil
import pytest

from nibbleflow.engine import reload, stall, text_settings
from nibbleflow.engine.messages import Command
from nibbleflow.engine.parallel import followers
from nibbleflow.engine.reference import weights as reference_weights
from nibbleflow.engine.weights import pack, read_pool
from nibbleflow.errors import NibbleflowError
from tests.engine.parallel.test_parallel import parallel_driver
from tests.engine.weights.test_reload_traffic import PROMPTS, Judge
from tests.support.driver import Driver

HOLD_SECONDS = 30


@pytest.fixture(scope="module")
def judge(tiny):
    return Judge(tiny("qwen2", 0), tiny("qwen2", 1))


@pytest.fixture(params=["builtin", "reference"])
def driver(request, judge):
    with judge.start(engine=request.param) as driver:
        yield driver


@pytest.fixture
def let_a_hold_pass(monkeypatch):
    """Return a function that moves the drain's clock on, and runs a step."""

    class Clock:
        now = 0

        def monotonic(self):
            return self.now

    def advance(driver):
        clock.now += HOLD_SECONDS + 1
        driver.engine.step()

    clock = Clock()
    monkeypatch.setattr("nibbleflow.engine.drain.time", clock)
    return advance


def staged_reload(judge, driver, version="B"):
    command = judge.reload(driver, version)
    driver.await_preparation()
    driver.engine.step()
    return command


def cancel(driver, command):
    driver.engine.handle_message(Command(command, "cancel", {"reason": "Gone."}))


def outlast_the_first_hold(judge, driver, let_a_hold_pass):
    long = driver.begin(PROMPTS[0], 120)
    command = staged_reload(judge, driver)
    held = driver.submit(PROMPTS[1], 4)
    for _ in range(40):
        driver.engine.step()
    load = driver.engine.load
    assert (load.reload_phase, load.holds_new_requests, driver.outputs[held].tokens) == ("drain", True, [])
    let_a_hold_pass(driver)
    assert driver.result(held).finished.weight_version == "A" and not driver.outputs[long].finished
    assert (driver.engine.load.reload_phase, driver.engine.load.holds_new_requests) == ("drain", False)
    judge.check(PROMPTS[1], driver.result(held))
    return long, command


def assert_whole(judge, driver, request, prompt, version, length):
    output = driver.result(request)
    assert (output.finished.weight_version, len(output.tokens)) == (version, length)
    judge.check(prompt, output)


def test_new_requests_pass_a_long_one_and_the_reload_follows_it(judge, driver, let_a_hold_pass):
    long, command = outlast_the_first_hold(judge, driver, let_a_hold_pass)
    assert driver.reply(command).success and driver.engine.load.reload_phase is None
    assert_whole(judge, driver, long, PROMPTS[0], "A", 120)


@pytest.mark.parametrize("streams", [False, True])
def test_later_long_requests_start_again_unless_they_stream(judge, driver, let_a_hold_pass, streams):
    long, command = outlast_the_first_hold(judge, driver, let_a_hold_pass)
    later = driver.begin(PROMPTS[2], 150, streams=streams)
    let_a_hold_pass(driver)
    assert not driver.engine.load.holds_new_requests  # a hold is of no use while the first one runs
    assert_whole(judge, driver, long, PROMPTS[0], "A", 120)
    driver.engine.step()
    assert driver.engine.load.holds_new_requests
    let_a_hold_pass(driver)
    assert (command in driver.replies) != streams and not driver.engine.load.holds_new_requests
    assert_whole(judge, driver, later, PROMPTS[2], "A" if streams else "B", 150)
    assert driver.reply(command).success


def test_a_reload_that_is_cancelled_in_any_phase_never_commits(judge, driver):
    before = driver.checksum()
    long = driver.begin(PROMPTS[0], 100)
    draining = staged_reload(judge, driver)
    queued = judge.reload(driver, "B")
    held = driver.submit(PROMPTS[1], 4)
    cancel(driver, queued)
    cancel(driver, draining)
    assert "Gone. The reload was cancelled in its queue phase" in driver.replies[queued].message
    assert "drain phase. 1 requests were still running" in driver.replies[draining].message
    assert driver.result(held).finished and not driver.outputs[long].finished
    assert_whole(judge, driver, long, PROMPTS[0], "A", 100)
    preparing = judge.reload(driver, "B")
    driver.engine.step()
    cancel(driver, preparing)
    assert driver.checksum() == before and not driver.replies[preparing].success
    done = judge.reload(driver, "B")
    assert driver.reply(done).success
    cancel(driver, done)
    assert driver.replies[done].success


def test_a_read_that_never_returns_fails_and_does_no_harm_when_it_does(judge, driver, monkeypatch):
    is_builtin = driver.engine.info["engine"] == "builtin"
    places = [(reload, "find_model"), (text_settings, "read_chat")]
    if is_builtin:
        places += [(reload, "open_checkpoint"), (pack, "read_manifest"), (pack, "require_meant")]
    else:
        places += [(reference_weights, name) for name in ("open_weights", "hash_files", "fill_model")]
    before = driver.checksum()
    storage_is_back = threading.Event()
    older_threads = set(threading.enumerate())
    for module, name in places:
        original = getattr(module, name)
        with monkeypatch.context() as patch:
            patch.setattr(stall, "STALL_SECONDS", 0.5)
            patch.setattr(
                module,
                name,
                lambda *given, read=original, **named: storage_is_back.wait() and read(*given, **named),
            )
            assert "made no progress for 0.5 s" in driver.reply(judge.reload(driver, "B")).message
    assert driver.reply(judge.reload(driver, "A")).success
    storage_is_back.set()
    for thread in set(threading.enumerate()) - older_threads:
        if thread.name == "read":
            thread.join(60)
    assert driver.checksum() == before and driver.reply(judge.reload(driver, "B")).success


def test_slow_work_is_not_taken_for_a_stall(monkeypatch):
    def work():
        deadline = time.monotonic() + 1.3
        while time.monotonic() < deadline:
            pass
        return "done"

    monkeypatch.setattr(stall, "STALL_SECONDS", 1)
    assert stall.unless_stalled("it", work) == "done"
    busy_child = [sys.executable, "-c", "import time\nwhile time.process_time() < 1.3: pass"]
    assert stall.unless_stalled("it", lambda: subprocess.call(busy_child)) == 0
    with pytest.raises(NibbleflowError, match="Reading it made no progress"):
        stall.unless_stalled("it", lambda: time.sleep(5))


@pytest.mark.skipif(not read_pool.POOL_SUPPORTED, reason="needs reading processes")
@pytest.mark.parametrize("killable", [True, False])
def test_reading_processes_that_hang_are_replaced(tiny, device, monkeypatch, killable):
    driver = Driver(tiny(), device)
    pool = driver.engine.backend.arena._packer._reader._pool
    frozen = list(pool._processes)
    memory = pool.memory
    for process in frozen:
        process.send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(read_pool, "stall", SimpleNamespace(**vars(stall) | {"STALL_SECONDS": 0.5}))
        if not killable:  # as in an uninterruptible read
            patch.setattr(read_pool, "EXIT_SECONDS", 0.1)
            patch.setattr("subprocess.Popen.kill", lambda _: None)
        assert "the weights made no progress" in driver.reload(tiny(seed=1)).message
    for process in frozen:
        process.kill()
    assert (pool.memory is memory) == killable and driver.reload(tiny(seed=1)).success
    assert driver.checksum() == Driver(tiny(seed=1), device).checksum()


STALL_ON_REQUEST = """
import pathlib, sys, time
if "nibbleflow.engine.follower" in sys.orig_argv:
    from nibbleflow.engine import reload, stall
    from nibbleflow.engine.parallel import followers
    followers.HEARTBEAT_SECONDS = 0.05
    read = reload.open_checkpoint
    def open_checkpoint(*arguments, **options):
        if (switch := pathlib.Path(__file__).with_name("stall")).exists():
            switch.unlink()
            time.sleep(1000)
        return read(*arguments, **options)
    reload.open_checkpoint = open_checkpoint
    stall.STALL_SECONDS = 2
"""


@pytest.mark.slow
def test_with_two_ranks(judge, tmp_path, monkeypatch, let_a_hold_pass):
    (tmp_path / "sitecustomize.py").write_text(STALL_ON_REQUEST)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))
    with parallel_driver(judge.folders["A"], 2) as driver:
        driver.call("rename", new_version="A", abort_all_requests=False)
        (tmp_path / "stall").touch()
        message = driver.reply(judge.reload(driver, "B")).message
        assert message.startswith("Rank 1: Reading") and "no progress" in message
        long = driver.begin(PROMPTS[0], 20)
        cancel(driver, staged_reload(judge, driver))
        assert_whole(judge, driver, long, PROMPTS[0], "A", 20)
        long, command = outlast_the_first_hold(judge, driver, let_a_hold_pass)
        assert driver.reply(command).success
        assert_whole(judge, driver, driver.submit(PROMPTS[1], 5), PROMPTS[1], "B", 5)

        monkeypatch.setattr(followers, "HEARTBEAT_SECONDS", 0.05)
        psutil.Process(driver.engine._followers._processes[0].pid).suspend()
        assert "Rank 1 has been silent" in driver.call("checksum").message
