"""Runs requests in cohorts, whose rows all have the same number of tokens in one cache.

Nothing is padded, so windows and recurrent states are right by construction. While a cohort's shorter prompts
are already being answered, its longer ones are fed their own next tokens.
"""

import copy
import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from nibbleflow.engine.batch import (
    PromptLogprobsChunk,
    SamplingBatch,
    build_sampling_batch,
    take_prompt_logprobs,
)
from nibbleflow.engine.messages import WorkerMessage
from nibbleflow.engine.reference.cache import Cache
from nibbleflow.engine.reference.limits import CohortLimits
from nibbleflow.engine.reference.self_test import Abilities
from nibbleflow.engine.request_queue import RequestQueue
from nibbleflow.engine.requests import Request
from nibbleflow.kernels.upload import IntArray

log = logging.getLogger(__name__)
MAX_COHORTS = 2  # they take turns; a second keeps one long answer from holding up all others
HEAD_START_PASSES = 32  # before a second cohort is formed, so that a burst of requests can arrive whole
MAX_CANDIDATES = 4096  # from the front of the queue
MIN_RESERVED_TOKENS = 512  # of output; a cohort that outgrows its room is formed again
MIN_SHARED_TOKENS = 16
DROP_FRACTION = 1 / 8  # of the rows must have ended before the cache is copied without them


@dataclass(eq=False)
class Cohort:
    """Requests that advance together. A row whose request has ended stays until it is worth dropping."""

    slots: IntArray
    request_ids: IntArray
    max_length: int  # that its cache has room for
    shared_length: int  # up to which one row is computed for all
    length: int = 0
    num_passes: int = 0
    cache: Cache = None
    cache_rows: IntArray | None = None  # the rows of the cache that the next pass goes on with, if not all


class Pass(NamedTuple):
    """One forward pass of a cohort, up to the position `end`."""

    cohort: Cohort
    token_ids: IntArray  # [rows, end - start]
    start: int
    end: int
    num_logits: int  # for each row


class SharedPrefix(NamedTuple):
    """The tokens that the last cohort shared, with a cache of one row."""

    token_ids: IntArray
    cache: Cache


class CohortScheduler(RequestQueue):
    """Forms cohorts of prompts of similar length, and plans their passes."""

    def __init__(
        self,
        limits: CohortLimits,
        abilities: Abilities,
        share_prefixes: bool,
        deterministic: bool,
        report: Callable[[WorkerMessage], None],
    ) -> None:
        super().__init__(limits.max_running_requests, limits.context_length, report)
        self.limits = limits
        self._abilities = abilities
        self._share_prefixes = share_prefixes and abilities.batches and abilities.chunks
        self._deterministic = deterministic
        self._cohorts: deque[Cohort] = deque()
        self._prefix: SharedPrefix | None = None

    @property
    def cache_usage(self) -> float:
        return min(1.0, self._reserved_tokens() / self.limits.max_total_tokens)

    def reset_prefix_cache(self) -> None:
        self._prefix = None

    def schedule(self, admit_new: bool) -> Pass | None:
        """Plan the next cohort's pass. Without `admit_new`, only preempted requests leave the queue."""
        for cohort in list(self._cohorts):
            if cohort.length >= cohort.max_length:
                self._dissolve(cohort)
        had_head_start = all(cohort.num_passes >= HEAD_START_PASSES for cohort in self._cohorts)
        if self.waiting and len(self._cohorts) < MAX_COHORTS and had_head_start:
            self._form_cohort(admit_new)
        if not self._cohorts:
            return None
        self._cohorts.rotate()
        return self._plan_pass(self._cohorts[0])

    @contextmanager
    def completing(
        self, done: Pass, cache: Cache
    ) -> Iterator[tuple[SamplingBatch, list[PromptLogprobsChunk]]]:
        """Yield what to make of a pass's logits, as [rows * num_logits], and then record the pass."""
        table = self.table
        cohort = done.cohort
        rows = self._live_rows(cohort)
        slots = cohort.slots[rows]
        width = done.end - cohort.length
        last_logits = (rows + 1) * done.num_logits - 1
        table.num_computed_tokens[slots] = cohort.length
        prompt_logprobs = take_prompt_logprobs(
            table, slots, np.full(len(rows), width), last_logits + 1 - width
        )
        is_sampled = table.num_tokens[slots] == done.end
        sampling = build_sampling_batch(table, slots[is_sampled], last_logits[is_sampled])
        try:
            yield sampling, prompt_logprobs
        except Exception:  # these prompt tokens are still to be scored
            for chunk in prompt_logprobs:
                self._requests[chunk.params.id].next_logprob_position -= len(chunk.target_ids)
            raise

        table.num_tokens[sampling.slots] += 1
        cohort.length = done.end
        cohort.num_passes += 1
        cohort.cache = cache
        if cohort.length == cohort.shared_length:
            token_ids = table.token_ids[slots[0], : cohort.length].copy()
            self._prefix = SharedPrefix(token_ids, copy.deepcopy(cache))
            cohort.cache_rows = np.zeros_like(cohort.slots)

    def recover_from_out_of_memory(self, cohort: Cohort) -> None:
        """Halve the limits and form the cohort again. Fail its request if nothing is left to halve."""
        limits = self.limits
        requests = self._requests_of(cohort)
        self.reset_prefix_cache()
        can_cut_prompt = (
            self._abilities.chunks and not self._deterministic and limits.max_prefill_tokens > 256
        )
        if self.num_running == 1 and not can_cut_prompt:
            self._finish(requests[0], "out_of_memory")
            return
        if can_cut_prompt:
            self.limits = self.limits._replace(max_prefill_tokens=limits.max_prefill_tokens // 2)
        if self.num_running > 1:
            self.limits = self.limits._replace(max_total_tokens=max(1, self._reserved_tokens() // 2))
        log.warning("The device ran out of memory. %d requests start again in smaller passes.", len(requests))
        self._dissolve(cohort)

    def _form_cohort(self, admit_new: bool) -> None:
        """Start the oldest request, with those whose prompts are nearest to it in length."""
        oldest = self.waiting[0]
        if not self.table.free_slots or not (admit_new or oldest.started):
            return
        limits = self.limits

        def gap(request: Request) -> int:
            return abs(len(request.token_ids) - len(oldest.token_ids))

        candidates = [
            request
            for request in islice(self.waiting, MAX_CANDIDATES)
            if gap(request) <= limits.max_length_gap
            and (admit_new or request.started)
            and self._min_first_pass(request) == self._min_first_pass(oldest)
        ]
        candidates = sorted(candidates, key=gap)[: limits.max_running_requests]
        max_length = max(map(self._reserved_length, candidates))
        free_tokens = limits.max_total_tokens - self._reserved_tokens()
        num_rows = min(len(self.table.free_slots), free_tokens // (max_length + limits.row_overhead))
        # A small cohort's pass takes as long as a large one's.
        if self._cohorts and num_rows < len(candidates):
            return
        first_pass = self._min_first_pass(oldest) if self._abilities.chunks else len(oldest.token_ids)
        members = candidates[: max(1, min(num_rows, limits.max_prefill_tokens // first_pass))]
        self._start_cohort(members)

    def _start_cohort(self, members: list[Request]) -> None:
        """Give the requests slots and a cohort, which goes on from the saved prefix if they all have it."""
        shared = self._shared_tokens(members)
        prefix = self._prefix
        if prefix and not (
            len(prefix.token_ids) >= self._min_first_pass(members[0])
            and np.array_equal(prefix.token_ids, shared[: len(prefix.token_ids)])
        ):
            prefix = None
        cached_length = len(prefix.token_ids) if prefix else 0
        is_worth_sharing = len(members) > 1 and len(shared) >= cached_length + MIN_SHARED_TOKENS
        chosen = set(members)
        self.waiting = deque(request for request in self.waiting if request not in chosen)
        slots = np.array([self._allocate(request, [], cached_length) for request in members])
        cohort = Cohort(
            slots,
            self.table.request_id[slots],
            max_length=max(map(self._reserved_length, members)),
            shared_length=len(shared) if is_worth_sharing else 0,
            length=cached_length,
            cache=copy.deepcopy(prefix.cache) if prefix else None,
        )
        if prefix and not is_worth_sharing:
            cohort.cache_rows = np.zeros_like(slots)
        self._cohorts.append(cohort)

    def _shared_tokens(self, members: list[Request]) -> IntArray:
        """Return the leading tokens that all the requests have, and of which none needs the logits."""
        first = members[0].token_ids
        length = min(request.max_prefix_length for request in members) if self._share_prefixes else 0
        for request in members[1:]:
            differences = np.flatnonzero(request.token_ids[:length] != first[:length])
            if len(differences):
                length = int(differences[0])
        return first[: length if length >= self._min_first_pass(members[0]) else 0]

    def _plan_pass(self, cohort: Cohort) -> Pass:
        """Take as many tokens as every live row knows, and as memory allows."""
        table = self.table
        limits = self.limits
        is_shared = cohort.length < cohort.shared_length
        if not is_shared:
            self._drop_ended_rows(cohort)
        live_slots = cohort.slots[self._live_rows(cohort)]
        first = table.requests[int(live_slots[0])]
        slots = live_slots[:1] if is_shared else cohort.slots
        end = cohort.shared_length if is_shared else int(table.num_tokens[live_slots].min())
        if self._deterministic:  # a preempted request repeats its passes exactly
            end = max(first.prompt_length, cohort.length + 1)
        scored = [table.requests[slot] for slot in live_slots[table.returns_logprobs[live_slots]].tolist()]
        positions = [
            request.next_logprob_position
            for request in scored
            if request.next_logprob_position < request.prompt_length - 1
        ]
        first_scored = min(positions, default=end)

        if self._abilities.chunks:
            max_tokens = min(limits.max_prefill_tokens, limits.max_attention_pairs // end)
            if first_scored < end:
                max_tokens = min(max_tokens, limits.max_scored_tokens)
            end = min(end, cohort.length + max(1, max_tokens // len(slots)))
        elif self._abilities.caches and cohort.length:
            end = cohort.length + 1
        if not cohort.length:
            end = max(end, self._min_first_pass(first))
        start = cohort.length if self._abilities.caches else 0
        token_ids = table.token_ids[slots, start:end].clip(min=0)  # an ended row may hold FAILED
        return Pass(cohort, token_ids, start, end, num_logits=max(1, end - first_scored))

    def _drop_ended_rows(self, cohort: Cohort) -> None:
        rows = self._live_rows(cohort)
        if len(rows) > (1 - DROP_FRACTION) * len(cohort.slots):
            return
        cohort.slots = cohort.slots[rows]
        cohort.request_ids = cohort.request_ids[rows]
        if cohort.length:
            cohort.cache_rows = rows if cohort.cache_rows is None else cohort.cache_rows[rows]

    def _min_first_pass(self, request: Request) -> int:
        """Return a first pass's fewest tokens, which must be enough to pick LongRoPE's frequencies."""
        switch = self.limits.rope_switch
        return switch + 1 if switch and len(request.token_ids) > switch else 1

    def _reserved_length(self, request: Request) -> int:
        """Return how far a request may run before it is preempted. Few use all the tokens that they may."""
        length = len(request.token_ids)
        reserved = min(
            request.prompt_length + request.params.max_new_tokens, length + max(length, MIN_RESERVED_TOKENS)
        )
        switch = self.limits.rope_switch
        return min(reserved, switch) if switch and length <= switch else reserved

    def _reserved_tokens(self) -> int:
        overhead = self.limits.row_overhead
        return sum(len(cohort.slots) * (cohort.max_length + overhead) for cohort in self._cohorts)

    def _live_rows(self, cohort: Cohort) -> IntArray:
        return np.flatnonzero(self.table.request_id[cohort.slots] == cohort.request_ids)

    def _requests_of(self, cohort: Cohort) -> list[Request]:
        return [self.table.requests[slot] for slot in cohort.slots[self._live_rows(cohort)].tolist()]

    def _dissolve(self, cohort: Cohort) -> None:
        for request in reversed(self._requests_of(cohort)):
            self._preempt(request)

    def _free(self, request: Request) -> None:
        self.table.deallocate(request)
        self._cohorts = deque(cohort for cohort in self._cohorts if len(self._live_rows(cohort)))
