"""Requests, and the table that holds the running ones as arrays so that a step costs no Python per token."""

import numpy as np

from nibbleflow.engine.messages import GenerateRequest
from nibbleflow.engine.pages import NO_PREFIX
from nibbleflow.kernels.rope import PAGE_SIZE

EMPTY = -1  # the slot of a waiting request, and the request id of a free slot
NO_TOKEN = -2
NO_PENALTIES = (0.0, 0.0, 1.0)
MAX_TOP_K = 2**31 - 1  # the largest int32, which keeps every token
MIN_TOP_P = 1e-30  # float32 must not round it to 0


class Request:
    """The scheduler's state for one request, whether it is waiting or running."""

    def __init__(self, params: GenerateRequest) -> None:
        self.params = params
        self.prompt_length = len(params.prompt)
        self.token_ids = np.array(params.prompt, np.int32)  # with the output so far, once it is preempted
        params.prompt = []  # a queue of Python integers would take nine times the memory
        self.slot = EMPTY
        self.prefix_id = NO_PREFIX  # of its pages that are in the prefix cache
        self.num_cached_pages = 0
        self.restart()

    def restart(self) -> None:
        """Drop any output, as if the request had never run."""
        self.token_ids = self.token_ids[: self.prompt_length]
        self.weight_version: str | None = None  # set when it first runs
        self.cached_tokens = 0  # prompt tokens found in the prefix cache when it first ran
        self.num_verifications = 0  # steps in which it had drafts
        self.num_drafts = 0
        self.num_correct_drafts = 0
        self.routed_experts = bytearray()  # for the tokens up to `next_routed_position`
        self.next_routed_position = self.params.routed_experts_start
        # The first prompt position whose successor's log-probability is still to be returned.
        if self.params.logprobs and self.params.logprob_start >= 0:
            self.next_logprob_position = self.params.logprob_start
        else:
            self.next_logprob_position = self.prompt_length

    @property
    def started(self) -> bool:
        return self.weight_version is not None

    @property
    def max_prefix_length(self) -> int:
        """The number of leading tokens that may come from the cache. Logits are needed from the next on."""
        if self.next_logprob_position < self.prompt_length - 1:
            return self.next_logprob_position
        return len(self.token_ids) - 1


class RequestTable:
    """The running requests as arrays, with one row, or slot, for each."""

    def __init__(self, num_slots: int, context_length: int, max_stop_tokens: int) -> None:
        self.requests: dict[int, Request] = {}  # by slot, in order of admission
        self.free_slots = list(range(num_slots))[::-1]
        self.request_id = np.full(num_slots, EMPTY, np.int64)

        # A token still being sampled is the placeholder -1 - i, where i is its row in the sampling batch.
        self.token_ids = np.zeros((num_slots, context_length + 1), np.int32)
        self.prompt_length = np.zeros(num_slots, np.int64)
        self.num_tokens = np.zeros(num_slots, np.int64)  # counting a placeholder
        self.num_known_tokens = np.zeros(num_slots, np.int64)  # not counting it
        self.num_computed_tokens = np.zeros(num_slots, np.int64)  # whose KV is written or on its way
        self.max_length = np.zeros(num_slots, np.int64)
        self.at_max_length = np.zeros(num_slots, bool)  # its last token is being sampled

        self.page_table = np.zeros((num_slots, -(-context_length // PAGE_SIZE)), np.int32)
        self.num_pages = np.zeros(num_slots, np.int64)
        self.num_shared_pages = np.zeros(num_slots, np.int64)  # leading pages read together with other rows

        self.stop_token_ids = np.full((num_slots, max_stop_tokens), NO_TOKEN, np.int32)
        self.temperature = np.zeros(num_slots, np.float32)
        self.seed = np.zeros(num_slots, np.uint64)
        self.top_k = np.zeros(num_slots, np.int32)
        self.top_p = np.zeros(num_slots, np.float32)
        self.min_p = np.zeros(num_slots, np.float32)
        self.truncates = np.zeros(num_slots, bool)  # it samples with top-k, top-p or min-p
        self.returns_logprobs = np.zeros(num_slots, bool)
        self.adjusts_logits = np.zeros(num_slots, bool)
        self.min_new_tokens = np.zeros(num_slots, np.int64)
        self.penalties = np.zeros((num_slots, len(NO_PENALTIES)), np.float32)

    def allocate(
        self, request: Request, pages: list[int], num_computed_tokens: int, stop_token_ids: list[int]
    ) -> int:
        """Put the request in a free slot, and return that slot."""
        slot = self.free_slots.pop()
        request.slot = slot
        params = request.params
        num_tokens = len(request.token_ids)
        self.requests[slot] = request
        self.request_id[slot] = params.id

        self.token_ids[slot, :num_tokens] = request.token_ids
        self.prompt_length[slot] = request.prompt_length
        self.num_tokens[slot] = num_tokens
        self.num_known_tokens[slot] = num_tokens
        self.num_computed_tokens[slot] = num_computed_tokens
        self.max_length[slot] = request.prompt_length + params.max_new_tokens
        self.at_max_length[slot] = False

        self.page_table[slot, : len(pages)] = pages
        self.num_pages[slot] = len(pages)
        self.num_shared_pages[slot] = 0

        self.stop_token_ids[slot] = NO_TOKEN
        self.stop_token_ids[slot, : len(stop_token_ids)] = stop_token_ids
        self.temperature[slot] = params.temperature
        self.seed[slot] = params.seed
        self.top_k[slot] = min(params.top_k, MAX_TOP_K) if params.top_k > 0 else MAX_TOP_K
        self.top_p[slot] = max(params.top_p, MIN_TOP_P)
        self.min_p[slot] = params.min_p
        self.truncates[slot] = params.temperature > 0 and (
            params.top_k > 0 or params.top_p < 1 or params.min_p > 0
        )
        self.returns_logprobs[slot] = params.logprobs
        self.adjusts_logits[slot] = bool(
            params.min_new_tokens or params.biases or tuple(params.penalties) != NO_PENALTIES
        )
        self.min_new_tokens[slot] = params.min_new_tokens
        self.penalties[slot] = params.penalties
        return slot

    def deallocate(self, request: Request) -> None:
        """Free the request's slot. Its pages are the caller's to release."""
        del self.requests[request.slot]
        self.request_id[request.slot] = EMPTY
        self.free_slots.append(request.slot)
        request.slot = EMPTY
