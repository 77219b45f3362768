"""Drives an engine in this process, a step at a time."""

import random
import time
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count

from nibbleflow.engine import messages
from nibbleflow.engine.choice import start_engine
from nibbleflow.engine.options import EngineOptions


def random_tokens(length, seed=0):
    """Return token ids that every tiny model's vocabulary has."""
    return random.Random(seed).choices(range(256), k=length)


@dataclass
class Output:
    """What the engine has reported about one request."""

    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finished: messages.RequestFinished | None = None


class Driver:
    """An engine without a server, and a record of all that it reports."""

    def __init__(self, folder, device="cpu", overlap=False, **options):
        self.outputs = defaultdict(Output)
        self.replies = {}
        self._ids = count()
        options = {"max_running_requests": 16, "max_total_tokens": 8192} | options
        self.engine = start_engine(folder, EngineOptions(device=device, **options), self._receive)
        if overlap:  # a CPU gains nothing from it, but can test it
            self.engine._overlap = True

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.engine.close()

    def submit(self, prompt, new_tokens, **sampling):
        message = messages.GenerateRequest(
            next(self._ids), list(prompt), new_tokens, **{"ignore_eos": True} | sampling
        )
        self.engine.handle_message(message)
        return message.id

    def command(self, name, **arguments):
        message = messages.Command(next(self._ids), name, arguments)
        self.engine.handle_message(message)
        return message.id

    def run_until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, "the engine hangs"
            if not self.engine.step():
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
        """Submit a request, and return its id once it is decoding."""
        request = self.submit(prompt, new_tokens, **sampling)
        self.run_until(lambda: len(self.outputs[request].tokens) >= 3)
        return request

    def await_preparation(self):
        """Wait until the first queued reload is staged, so that the next step finds it ready."""
        job = self.engine._jobs[0]
        while job.future is None:
            self.engine.step()
        job.future.exception()

    def signature(self, batch=1):
        """Return fixed prompts' tokens and log-probabilities from an empty cache, to compare bit for bit."""
        assert self.call("flush").success
        outputs = self.generate([random_tokens(20 + i % 7, i) for i in range(batch)], 6, logprobs=True)
        return [(output.tokens, output.logprobs) for output in outputs]

    def _receive(self, message):
        match message:
            case messages.TokenOutputs(ids, tokens):
                for request, token in zip(ids, tokens, strict=True):
                    assert not self.outputs[request].finished
                    self.outputs[request].tokens.append(token)
            case messages.LogprobOutputs():
                for request, logprob in zip(message.ids, message.logprobs, strict=True):
                    output = self.outputs[request]
                    if not output.finished:
                        logprobs = output.prompt_logprobs if message.of_prompt else output.logprobs
                        logprobs.append(logprob)
            case messages.RequestFinished():
                assert not self.outputs[message.id].finished
                self.outputs[message.id].finished = message
            case messages.RequestRestarted():
                self.outputs[message.id] = Output()
            case messages.ModelInfoUpdate():
                self.chat = message.chat
            case messages.CommandReply():
                self.replies[message.id] = message
