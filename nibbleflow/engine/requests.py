"""Requests, and the table that holds the running ones as arrays so that a step costs no Python per token."""

import numpy as np

from nibbleflow.engine.messages import GenerateRequest
from nibbleflow.engine.pages import NO_PREFIX
from nibbleflow.kernels.rope import PAGE_SIZE

EMPTY = -1
NO_TOKEN = -2
NO_PENALTIES = (0.0, 0.0, 1.0)


class Request:
    def __init__(self, params: GenerateRequest) -> None:
        self.params = params
        self.prompt_length = len(params.prompt)
        self.tokens = np.array(params.prompt, np.int32)  # with the output so far, once it has been preempted
        params.prompt = []  # a queue of Python integers would take nine times the memory
        self.slot = EMPTY
        self.prefix = NO_PREFIX
        self.published_pages = 0
        self.restart()

    def restart(self) -> None:
        self.tokens = self.tokens[: self.prompt_length]
        self.weight_version: str | None = None  # set when it first runs
        self.cached_tokens = 0
        wants_prompt = self.params.logprobs and self.params.logprob_start >= 0
        self.next_scored = self.params.logprob_start if wants_prompt else self.prompt_length

    @property
    def started(self) -> bool:
        return self.weight_version is not None

    @property
    def reusable_tokens(self) -> int:
        """How many leading tokens may come from the cache: logits are needed from the next one on."""
        return self.next_scored if self.next_scored < self.prompt_length - 1 else len(self.tokens) - 1


class RequestTable:
    """One row, or slot, for each running request."""

    def __init__(self, slots: int, context: int, stop_tokens: int) -> None:
        self.requests: dict[int, Request] = {}
        self.free = list(range(slots))[::-1]
        self.id = np.full(slots, EMPTY, np.int64)
        # A token still being sampled is -1 - i here, where i is its row in the step that is running.
        self.tokens = np.zeros((slots, context + 1), np.int32)
        self.length = np.zeros(slots, np.int64)  # counting a token still being sampled
        self.known = np.zeros(slots, np.int64)  # not counting it
        self.computed = np.zeros(slots, np.int64)  # tokens whose keys and values are written or on their way
        self.limit = np.zeros(slots, np.int64)
        self.exhausted = np.zeros(slots, bool)  # its last token is being sampled
        self.pages = np.zeros((slots, -(-context // PAGE_SIZE)), np.int32)
        self.held = np.zeros(slots, np.int64)
        self.shared = np.zeros(slots, np.int64)  # leading pages that are read together with other rows'
        self.stop_tokens = np.full((slots, stop_tokens), NO_TOKEN, np.int32)
        self.temperature = np.zeros(slots, np.float32)
        self.seed = np.zeros(slots, np.uint64)
        self.top_k = np.zeros(slots, np.int32)
        self.top_p = np.zeros(slots, np.float32)
        self.min_p = np.zeros(slots, np.float32)
        self.truncates = np.zeros(slots, bool)
        self.scored = np.zeros(slots, bool)
        self.adjusted = np.zeros(slots, bool)
        self.prompt_length = np.zeros(slots, np.int64)
        self.min_new_tokens = np.zeros(slots, np.int64)
        self.penalties = np.zeros((slots, len(NO_PENALTIES)), np.float32)

    def allocate(self, request: Request, pages: list[int], computed: int, stop_tokens: list[int]) -> int:
        slot = request.slot = self.free.pop()
        params = request.params
        length = len(request.tokens)
        self.requests[slot] = request
        self.id[slot] = params.id
        self.tokens[slot, :length] = request.tokens
        self.length[slot] = self.known[slot] = length
        self.computed[slot] = computed
        self.limit[slot] = request.prompt_length + params.max_new_tokens
        self.exhausted[slot] = False
        self.pages[slot, : len(pages)] = pages
        self.held[slot] = len(pages)
        self.shared[slot] = 0
        self.stop_tokens[slot] = NO_TOKEN
        self.stop_tokens[slot, : len(stop_tokens)] = stop_tokens
        self.temperature[slot] = params.temperature
        self.seed[slot] = params.seed
        self.top_k[slot] = min(params.top_k, 2**31 - 1) if params.top_k > 0 else 2**31 - 1
        self.top_p[slot], self.min_p[slot] = (
            max(params.top_p, 1e-30),
            params.min_p,
        )  # float32 must not make it 0
        self.truncates[slot] = params.temperature > 0 and (
            params.top_k > 0 or params.top_p < 1 or params.min_p > 0
        )
        self.scored[slot] = params.logprobs
        self.adjusted[slot] = bool(
            params.min_new_tokens or params.biases or tuple(params.penalties) != NO_PENALTIES
        )
        self.prompt_length[slot] = request.prompt_length
        self.min_new_tokens[slot] = params.min_new_tokens
        self.penalties[slot] = params.penalties
        return slot

    def deallocate(self, request: Request) -> None:
        del self.requests[request.slot]
        self.id[request.slot] = EMPTY
        self.free.append(request.slot)
        request.slot = EMPTY
