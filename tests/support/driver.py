"""Drives an engine in this process, a step at a time."""

import random
import time
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count

from nibbleflow.engine import messages
from nibbleflow.engine.core import Engine
from nibbleflow.engine.options import EngineOptions


def random_tokens(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


@dataclass
class Output:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finished: messages.Finished | None = None


class Driver:
    def __init__(self, folder, device="cpu", overlap=False, **options):
        self.outputs = defaultdict(Output)
        self.replies = {}
        self._ids = count()
        options = {"max_running_requests": 16, "max_total_tokens": 8192} | options
        self.engine = Engine(folder, EngineOptions(device=device, **options), self._receive)
        self.engine._overlap |= overlap  # a CPU relative_scales nothing from running ahead, but can test it

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.engine.close()

    def submit(self, prompt, new_tokens, **sampling):
        order = messages.GenerateRequest(
            next(self._ids), list(prompt), new_tokens, **{"ignore_eos": True} | sampling
        )
        self.engine.handle(order)
        return order.id

    def command(self, name, **arguments):
        order = messages.Command(next(self._ids), name, arguments)
        self.engine.handle(order)
        return order.id

    def run_until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, "the engine hangs"
            if not self.engine.advance():
                time.sleep(0.001)

    def result(self, request):
        self.run_until(lambda: self.outputs[request].finished)
        return self.outputs[request]

    def reply(self, command):
        self.run_until(lambda: command in self.replies)
        return self.replies[command]

    def generate(self, prompts, new_tokens, **sampling):
        requests = [self.submit(prompt, new_tokens, **sampling) for prompt in prompts]
        return [self.result(request) for request in requests]

    def call(self, name, **arguments):
        return self.reply(self.command(name, **arguments))

    def reload(self, folder, **arguments):
        return self.call("reload", model_path=str(folder), **arguments)

    def checksum(self):
        return self.call("checksum").details["checksum"]

    def begin(self, prompt, new_tokens, **sampling):
        """Returns once the request is under way."""
        request = self.submit(prompt, new_tokens, **sampling)
        self.run_until(lambda: len(self.outputs[request].tokens) >= 3)
        return request

    def await_preparation(self):
        """The next step will find the first queued reload staged."""
        job = self.engine._jobs[0]
        while job.work is None:
            self.engine.advance()
        job.work.exception()

    def signature(self, batch=1):
        """Tokens and log-probabilities of fixed prompts from an empty cache, to be compared bit for bit."""
        assert self.call("flush").success
        outputs = self.generate([random_tokens(20 + i % 7, i) for i in range(batch)], 6, logprobs=True)
        return [(output.tokens, output.logprobs) for output in outputs]

    def _receive(self, report):
        match report:
            case messages.Tokens(ids, tokens):
                for request, token in zip(ids, tokens, strict=True):
                    assert not self.outputs[request].finished
                    self.outputs[request].tokens.append(token)
            case messages.Logprobs():
                for request, logprob in zip(report.ids, report.logprobs, strict=True):
                    if not (output := self.outputs[request]).finished:
                        (output.prompt_logprobs if report.of_prompt else output.logprobs).append(logprob)
            case messages.Finished():
                assert not self.outputs[report.id].finished
                self.outputs[report.id].finished = report
            case messages.Restarted():
                self.outputs[report.id] = Output()
            case messages.CommandReply():
                self.replies[report.id] = report
