"""Reloads, pauses and aborts among running requests: none is lost, and none mixes two versions."""

import random
from functools import cache

import psutil
import pytest
import torch

from nibbleflow.engine.messages import Abort
from tests.support.driver import Driver, random_tokens
from tests.support.models import (
    copy_of,
    editing_tensors,
    reference_logprobs,
    reference_model,
    split_across_shards,
)

MODES = ("abort", "retract", "in_place")
PROMPTS = [random_tokens(70) + random_tokens(3 + 9 * i, i + 1) for i in range(4)] + [
    [7],
    random_tokens(33, 9),
]
DOWN = "model.layers.1.self_attn.o_proj"


class Judge:
    """Two versions, A and B, with transformers as the reference for which of them gave an output."""

    def __init__(self, a, b):
        self.folders = {"A": a, "B": b}
        self._models = {name: reference_model(folder) for name, folder in self.folders.items()}
        self.error = cache(self._worst_error)

    def start(self, **options):
        driver = Driver(self.folders["A"], **options)
        driver.call("rename", new_version="A", abort_all_requests=False)
        return driver

    def reload(self, driver, version, **arguments):
        return driver.command(
            "reload", model_path=str(self.folders[version]), weight_version=version, **arguments
        )

    def check(self, prompt, output, device="cpu"):
        if output.tokens:
            error = self.error(output.finished.weight_version, tuple(prompt), tuple(output.tokens))
            # The other version's tokens are off by 2 and more.
            assert error < (1e-4 if device == "cpu" else 0.5)

    def _worst_error(self, version, prompt, tokens):
        """Return how far any of the tokens falls short of being the likeliest."""
        logprobs = reference_logprobs(self._models[version], [*prompt, *tokens])[len(prompt) - 1 : -1]
        return float((logprobs.amax(dim=1) - logprobs[range(len(tokens)), list(tokens)]).max())


@pytest.fixture(scope="module")
def judge(tiny, tmp_path_factory):
    b = split_across_shards(tiny("qwen2", 1, nvfp4=True), tmp_path_factory.mktemp("b") / "b")
    return Judge(tiny("qwen2", 0, nvfp4=True), b)


@pytest.fixture(scope="module")
def broken(tiny, tmp_path_factory):
    """Make a checkpoint that fails in each of the phases: inspection, staging and the commit."""
    edits = [
        lambda tensors: tensors.pop(f"{DOWN}.weight_scale"),
        lambda tensors: tensors[f"{DOWN}.weight_scale_2"].fill_(torch.nan),
        lambda tensors: tensors[f"{DOWN}.weight_scale_2"].fill_(3e38),
    ]
    folders = [copy_of(tiny("qwen2", 1, True), tmp_path_factory.mktemp("broken") / "b") for _ in edits]
    for folder, edit in zip(folders, edits, strict=True):
        with editing_tensors(folder) as tensors:
            edit(tensors)
    return folders


def test_the_judge_tells_the_versions_apart(judge):
    (output,) = judge.start().generate(PROMPTS[:1], 4)
    output.finished.weight_version = "B"
    with pytest.raises(AssertionError):
        judge.check(PROMPTS[0], output, "cuda")


@pytest.mark.parametrize("racing", [False, True], ids=["in turn", "continue racing the reload"])
@pytest.mark.parametrize("mode", MODES)
def test_pause_reload_continue(judge, mode, racing, device):
    driver = judge.start(device=device, overlap=True)
    long = driver.begin(PROMPTS[0], 60)
    assert driver.call("pause", mode=mode).success
    frozen = len(driver.outputs[long].tokens)
    later = driver.submit(PROMPTS[1], 4)
    assert not any(driver.engine.step() for _ in range(3))
    assert (len(driver.outputs[long].tokens), driver.outputs[later].tokens) == (frozen, [])
    assert driver.call("flush").success == (mode != "in_place")

    reload = judge.reload(driver, "B")
    if not racing:
        driver.reply(reload)
    driver.call("continue")
    reply = driver.reply(reload)
    output = driver.result(long)
    if mode == "in_place" and not racing:
        assert not reply.success and "1 requests are paused in_place" in reply.message
    else:
        assert reply.success
    restarted = mode == "retract" and not racing
    assert output.finished.weight_version == ("B" if restarted else "A")
    assert (output.finished.reason, len(output.tokens)) == (
        ("abort", frozen) if mode == "abort" else ("length", 60)
    )
    judge.check(PROMPTS[0], output, device)
    judge.check(PROMPTS[1], driver.result(later), device)


def test_requests_paused_in_place_can_be_aborted_by_the_reload(judge):
    driver = judge.start()
    request = driver.begin(PROMPTS[0], 60)
    driver.call("pause", mode="in_place")
    assert driver.reply(judge.reload(driver, "B", abort_all_requests=True)).success
    assert (driver.result(request).finished.reason, driver.result(request).finished.weight_version) == (
        "abort",
        "A",
    )


def test_aborting_all_under_steady_arrivals(judge, device):
    driver = judge.start(device=device, overlap=True)
    requests = [driver.begin(PROMPTS[0], 900)]
    reload = judge.reload(driver, "B", abort_all_requests=True)
    for _ in range(200):
        requests.append(driver.submit(PROMPTS[0], 12))
        driver.engine.step()
        if reload not in driver.replies and len(requests) > 20:
            driver.await_preparation()
    outputs = [driver.result(request) for request in requests]
    assert driver.replies[reload].success and outputs[0].finished.reason == "abort"
    assert (outputs[-1].finished.reason, outputs[-1].finished.weight_version) == ("length", "B")
    for output in outputs:
        judge.check(PROMPTS[0], output, device)


def test_two_reloads_at_once_are_done_in_order(judge):
    driver = judge.start()
    on_a = driver.checksum()
    commands = []
    for version in "BA":
        commands += [judge.reload(driver, version), driver.command("checksum")]
    details = [driver.reply(command).details for command in commands]
    assert [entry["weight_version"] for entry in details] == list("BBAA")
    assert details[1]["checksum"] != details[3]["checksum"] == on_a
    assert list(details[0]["seconds"]) == ["queue", "fetch", "inspect", "stage", "drain", "commit", "total"]


class RandomWalk:
    """Random calls on one engine, and a model of what each may lead to."""

    def __init__(self, seed, judge, broken):
        self.rng = random.Random(seed)
        self.judge = judge
        self.broken = broken
        # So little room that requests queue, prefills are chunked, and some are preempted.
        options = {"max_running_requests": 4, "max_total_tokens": 192, "chunked_prefill_size": 48}
        self.driver = judge.start(overlap=True, **options)
        self.version = "A"
        self.seen = set()
        self.requests = {}
        self.abortable = set()
        self.reloads = {}

    def generate(self):
        prompt = self.rng.choice(PROMPTS)
        tokens = self.rng.randint(1, 30)
        self.requests[self.driver.submit(prompt, tokens)] = (prompt, tokens)

    def reload(self):
        version = self.rng.choice("AB")
        abort = self.rng.random() < 0.2
        self.reloads[self.judge.reload(self.driver, version, abort_all_requests=abort)] = (version, abort)

    def reload_badly(self):
        command = self.driver.command("reload", model_path=str(self.rng.choice(self.broken)))
        self.reloads[command] = (None, False)

    def pause(self):
        mode = self.rng.choice(MODES)
        self.abortable.update(self.requests if mode == "abort" else ())
        assert self.driver.replies[self.driver.command("pause", mode=mode)].success

    def resume(self):
        assert self.driver.replies[self.driver.command("continue")].success

    def flush(self):
        self.seen.add(("flush", self.driver.replies[self.driver.command("flush")].success))

    def abort(self):
        chosen = self.rng.choice([*self.requests, -1][-5:])
        self.abortable.add(chosen)
        self.driver.engine.handle_message(Abort([chosen]))

    def step(self):
        for _ in range(self.rng.randint(1, 6)):
            if self.driver.engine._jobs:
                self.driver.await_preparation()  # the other thread's timing would make runs differ
            self.driver.engine.step()
            self._check_replies()

    def finish(self):
        while self.reloads:  # every reload returns, even during a pause
            self.driver.reply(next(iter(self.reloads)))
            self._check_replies()
        self.resume()
        for request, (prompt, tokens) in self.requests.items():
            output = self.driver.result(request)
            self.judge.check(prompt, output)
            assert len(output.tokens) == tokens or request in self.abortable
            self.seen.add((output.finished.weight_version, output.finished.reason))
        assert not self.driver.engine.scheduler.pool.ref_counts.any()

    def _check_replies(self):
        for command in [command for command in self.reloads if command in self.driver.replies]:
            new_version, aborts = self.reloads.pop(command)
            reply = self.driver.replies[command]
            assert reply.success == bool(new_version) or "paused in_place" in reply.message
            self.version = new_version if reply.success else self.version
            assert reply.details["weight_version"] == self.version
            self.abortable.update(self.requests if aborts else ())
            self.seen.add("reloaded" if reply.success else "held" if new_version else "refused")


def test_any_interleaving(judge, broken):
    odds = {"generate": 5, "step": 8, "reload": 2, "reload_badly": 1, "pause": 2, "resume": 3}
    odds = odds | {"flush": 1, "abort": 1}
    seen = set()
    for seed in range(25):
        walk = RandomWalk(seed, judge, broken)
        for action in walk.rng.choices(list(odds), list(odds.values()), k=80):
            getattr(walk, action)()
        walk.finish()
        seen |= walk.seen
    endings = {(version, reason) for version in "AB" for reason in ("length", "abort")}
    assert seen == {"reloaded", "held", "refused", ("flush", True), ("flush", False), *endings}


def test_soak(judge, broken, placement):
    """Reloads under load, every fourth of them broken."""
    device = placement["device"]
    rng = random.Random(0)
    driver = judge.start(**placement)
    active = {}
    served = []
    memory = []

    def step():
        for request in [request for request in active if driver.outputs[request].finished]:
            served.append((*active.pop(request), driver.outputs.pop(request)))
        while len(active) < 12:
            prompt = rng.choice(PROMPTS)
            tokens = rng.choice([2, 5, 9])
            active[driver.submit(prompt, tokens)] = (prompt, tokens)

    for number in range(60 if device == "cpu" else 200):
        if number % 4 == 3:
            command = driver.command("reload", model_path=str(broken[number % 3]))
        else:
            command = judge.reload(driver, "A" if driver.engine.info["weight_version"] == "B" else "B")
        driver.run_until(lambda command=command: step() or command in driver.replies)
        assert driver.replies[command].success == (number % 4 != 3)
        if number % 10 == 9:
            memory.append((psutil.Process().memory_info().rss, torch.cuda.memory_reserved()))
    served += [(*asked, driver.result(request)) for request, asked in active.items()]

    (host_before, gpu_before) = memory[1]
    (host_after, gpu_after) = memory[-1]
    print(f"{len(served)} requests; host and GPU bytes went from {memory[1]} to {memory[-1]}")
    assert host_after - host_before < 32 << 20 and gpu_after - gpu_before <= 4 << 20
    assert {output.finished.weight_version for *_, output in served} == {"A", "B"}
    for prompt, tokens, output in served:
        assert len(output.tokens) == tokens
        judge.check(prompt, output, device)
