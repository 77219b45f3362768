"""An engine that computes nothing, so that the front process can be given more than a CPU could generate."""

import numpy as np

from nibbleflow.engine import messages
from nibbleflow.engine.sampler import CHUNK_ROWS

CONTEXT = 131_072
VOCABULARY = 50_000
BATCH = 2048
STEPS_AT_ONCE = 8


class InstantEngine:
    """It has a GPU's batch sizes and sends a real engine's messages, as fast as they are read."""

    has_background_work = False
    load = messages.LoadReport()

    def __init__(self, folder, options, report, model_path, **_):
        self._report = report
        self._waiting = []
        self._running = {}  # by id: the request, and how many tokens it still gets
        self._rng = np.random.default_rng(0)
        execution = {"device": "cpu", "cuda_graphs": [], "weights": "", "products": "", "attention": ""}
        info = {"model_path": model_path, "execution": execution, "enable_deterministic_inference": False}
        info |= {"context_length": CONTEXT, "vocab_size": VOCABULARY, "max_running_requests": BATCH}
        report(messages.ModelInfoUpdate(info, {"template": (folder / "chat_template.jinja").read_text()}))

    def handle_message(self, message):
        if isinstance(message, messages.GenerateRequest):
            self._waiting.append(message)

    def step(self):
        while self._waiting and len(self._running) < BATCH:
            request = self._waiting.pop()
            self._running[request.id] = [request, request.max_new_tokens]
            if request.logprobs and request.logprob_start >= 0:
                self._score([request] * (len(request.prompt) - request.logprob_start - 1), of_prompt=True)
                break
        had_work = bool(self._running)
        for _ in range(STEPS_AT_ONCE):
            self._decode()
        return had_work

    def _decode(self):
        requests = [request for request, num_left in self._running.values() if num_left]
        self._score([request for request in requests if request.logprobs], of_prompt=False)
        if requests:
            self._report(
                messages.TokenOutputs([request.id for request in requests], self._ids(len(requests)))
            )
        for request_id, state in list(self._running.items()):
            state[1] -= 1
            if state[1] <= 0:
                del self._running[request_id]
                self._report(messages.RequestFinished(request_id, "length", 0, "v"))

    def _score(self, requests, of_prompt):
        for start in range(0, len(requests), CHUNK_ROWS):
            ids = [request.id for request in requests[start : start + CHUNK_ROWS]]
            top = (len(ids), requests[0].top_logprobs)
            picked = (len(ids), len(requests[0].picked_token_ids))
            logprobs = [-self._rng.random(shape) for shape in (len(ids), top, picked)]
            self._report(
                messages.LogprobOutputs(ids, of_prompt, logprobs[0], logprobs[1], self._ids(top), logprobs[2])
            )

    def _ids(self, shape):
        return self._rng.integers(300, VOCABULARY, shape)
