"""Decides what each step computes, by continuous batching with chunked prefill. It has no tensor code."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from nibbleflow.checkpoint.description import MAX_EOS_TOKENS
from nibbleflow.engine.attention_plan import choose_shared_prefixes
from nibbleflow.engine.batch import Batch, SamplingBatch, build_batch
from nibbleflow.engine.messages import (
    MAX_STOP_TOKENS,
    GenerateRequest,
    RequestFinished,
    RequestRestarted,
    RequestStarted,
    TokenOutputs,
    WorkerMessage,
)
from nibbleflow.engine.pages import PagePool
from nibbleflow.engine.requests import EMPTY, Request, RequestTable
from nibbleflow.kernels.rope import PAGE_SIZE
from nibbleflow.kernels.sampling import FAILED
from nibbleflow.kernels.upload import IntArray


class SchedulerLimits(NamedTuple):
    """The sizes that bound a request, a step and the KV cache."""

    context_length: int
    max_running_requests: int
    max_prefill_tokens: int  # in one step
    num_pages: int  # counting the scratch page


class Scheduler:
    """Admits, batches, preempts and finishes requests. Their output goes to `report` as messages."""

    def __init__(
        self, limits: SchedulerLimits, enable_prefix_cache: bool, report: Callable[[WorkerMessage], None]
    ) -> None:
        self.pool = PagePool(limits.num_pages, enable_prefix_cache)
        self.table = RequestTable(
            limits.max_running_requests, limits.context_length, MAX_STOP_TOKENS + MAX_EOS_TOKENS
        )
        self.waiting: deque[Request] = deque()  # preempted requests come first
        self.weight_version = ""
        self.eos_token_ids: tuple[int, ...] = ()  # the model's EOS token ids
        self.num_preemptions = 0
        self._limits = limits
        self._report = report
        self._requests: dict[int, Request] = {}  # waiting and running, by id

    @property
    def num_unfinished(self) -> int:
        return len(self._requests)

    @property
    def num_running(self) -> int:
        return len(self.table.requests)

    @property
    def has_started_requests(self) -> bool:
        """Whether any request is running or has been preempted."""
        return bool(self.num_running or (self.waiting and self.waiting[0].started))

    def add_request(self, params: GenerateRequest) -> None:
        request = Request(params)
        self._requests[params.id] = request
        self.waiting.append(request)

    def schedule(self, admit_new: bool, step_running: bool) -> Batch | None:
        """Return the next step's batch, or None if nothing can run now.

        One earlier step may still be running, in which case the batch has placeholders for its tokens.
        Without `admit_new`, only preempted requests are taken from the queue.
        """
        table = self.table
        while True:
            slots = np.flatnonzero((table.request_id != EMPTY) & ~table.at_max_length)
            # These requests have filled their last page, and each needs another.
            growing = slots[table.num_computed_tokens[slots] == table.num_pages[slots] * PAGE_SIZE]
            if len(growing) <= self.pool.num_available:
                break
            if step_running:  # a request can only be preempted once all of its tokens are known
                return None
            newest = next(reversed(table.requests.values()))
            self._preempt(newest)
        table.page_table[growing, table.num_pages[growing]] = self.pool.allocate(len(growing))
        table.num_pages[growing] += 1

        num_uncomputed = table.num_tokens[slots] - table.num_computed_tokens[slots]
        decode_slots = slots[num_uncomputed == 1]
        prefill_slots, chunk_lens = self._schedule_prefills(slots[num_uncomputed > 1].tolist(), admit_new)
        if not len(decode_slots) and not len(prefill_slots):
            return None
        batch = build_batch(table, decode_slots, prefill_slots, chunk_lens)
        table.num_computed_tokens[decode_slots] += 1
        table.num_computed_tokens[prefill_slots] += chunk_lens
        if len(prefill_slots):
            choose_shared_prefixes(table, np.flatnonzero(table.request_id != EMPTY), self.pool.ref_counts)

        sampled_slots = batch.sampling.slots
        placeholders = -1 - np.arange(len(sampled_slots))
        table.token_ids[sampled_slots, batch.sampling.positions] = placeholders
        table.num_tokens[sampled_slots] += 1
        table.at_max_length[sampled_slots] = (
            table.num_tokens[sampled_slots] >= table.max_length[sampled_slots]
        )
        return batch

    def update_from_output(self, sampling: SamplingBatch, sampled_ids: IntArray) -> None:
        """Record and report a step's sampled tokens, and finish the requests that they end."""
        table = self.table
        is_running = table.request_id[sampling.slots] == sampling.request_ids  # others ended during the step
        slots = sampling.slots[is_running]
        positions = sampling.positions[is_running]
        token_ids = sampled_ids[is_running]
        table.token_ids[slots, positions] = token_ids
        table.num_known_tokens[slots] = positions + 1

        failed = token_ids == FAILED
        is_output = ~failed & (positions < table.max_length[slots])  # `max_new_tokens` may be 0
        if is_output.any():
            self._report(
                TokenOutputs(table.request_id[slots[is_output]].tolist(), token_ids[is_output].tolist())
            )
        stopped = is_output & (table.stop_token_ids[slots] == token_ids[:, None]).any(axis=1)
        finished = failed | stopped | (positions + 1 >= table.max_length[slots])
        for row in np.flatnonzero(finished).tolist():
            if failed[row]:
                reason = "error"
            elif stopped[row]:
                reason = "stop"
            else:
                reason = "length"
            self._finish(table.requests[int(slots[row])], reason)

    def abort(self, request_ids: Iterable[int] | None) -> None:
        """Abort these requests, or all of them for None. Unknown and repeated ids are ignored."""
        unique_ids = dict.fromkeys(self._requests if request_ids is None else request_ids)
        aborted = [self._requests[request_id] for request_id in unique_ids if request_id in self._requests]
        queued = {request for request in aborted if request.slot == EMPTY}
        if queued:
            self.waiting = deque(request for request in self.waiting if request not in queued)
        for request in aborted:
            self._finish(request, "abort")

    def retract_all(self) -> None:
        """Put every running request back in the queue. No step may be running."""
        for request in reversed(list(self.table.requests.values())):
            self._preempt(request)

    def restart_retracted(self) -> None:
        """Restart retracted requests after a reload, because their output came from the old weights."""
        for request in self.waiting:
            if request.started:
                self._report(RequestRestarted(request.params.id))
                request.restart()

    def _schedule_prefills(self, partial_slots: list[int], admit_new: bool) -> tuple[IntArray, IntArray]:
        """Spend the step's prefill budget on partly computed prompts, and then on waiting requests.

        Return the slots and the number of tokens that each computes.
        """
        table = self.table
        token_budget = self._limits.max_prefill_tokens
        slots = []
        chunk_lens = []
        while token_budget:
            slot = partial_slots.pop() if partial_slots else self._admit(admit_new)
            if slot is None:
                break
            chunk_len = min(token_budget, int(table.num_tokens[slot] - table.num_computed_tokens[slot]))
            # A layer writes all of a step's keys before it attends, so the next request can share these now.
            self._cache_full_pages(table.requests[slot], int(table.num_computed_tokens[slot]) + chunk_len)
            slots.append(slot)
            chunk_lens.append(chunk_len)
            token_budget -= chunk_len
        return np.array(slots, np.int64), np.array(chunk_lens, np.int64)

    def _admit(self, admit_new: bool) -> int | None:
        """Give the first waiting request its pages and a slot. Return the slot, or None if it must wait."""
        if not self.waiting or not self.table.free_slots:
            return None
        request = self.waiting[0]
        if not (admit_new or request.started):
            return None
        cached_pages, prefix_id = self.pool.match_prefix(request.token_ids[: request.max_prefix_length])
        num_new_pages = -(-len(request.token_ids) // PAGE_SIZE) - len(cached_pages)
        # One page is kept back for each running request, or admitting would lead straight to preempting.
        num_required = num_new_pages + self.pool.count_evictable(cached_pages) + self.num_running
        if num_required > self.pool.num_available:
            return None

        self.waiting.popleft()
        self.pool.acquire(cached_pages)
        request.prefix_id = prefix_id
        request.num_cached_pages = len(cached_pages)
        num_cached_tokens = len(cached_pages) * PAGE_SIZE
        if not request.started:
            request.weight_version = self.weight_version
            request.cached_tokens = num_cached_tokens
            self._report(RequestStarted(request.params.id, request.cached_tokens, self.weight_version))
        params = request.params
        stop_token_ids = [] if params.ignore_eos else [*params.stop_token_ids, *self.eos_token_ids]
        pages = cached_pages + self.pool.allocate(num_new_pages)
        return self.table.allocate(request, pages, num_cached_tokens, stop_token_ids)

    def _cache_full_pages(self, request: Request, num_tokens: int) -> None:
        """Add the pages that the request's first `num_tokens` tokens fill to the prefix cache."""
        start = request.num_cached_pages
        end = num_tokens // PAGE_SIZE
        if end > start:
            token_ids = self.table.token_ids[request.slot, start * PAGE_SIZE : end * PAGE_SIZE]
            pages = self.table.page_table[request.slot, start:end]
            request.prefix_id = self.pool.cache_pages(request.prefix_id, token_ids, pages)
            request.num_cached_pages = end

    def _free(self, request: Request) -> None:
        """Release a running request's slot and pages. Its full pages stay in the prefix cache."""
        table = self.table
        slot = request.slot
        num_tokens = int(min(table.num_computed_tokens[slot], table.num_known_tokens[slot]))
        self._cache_full_pages(request, num_tokens)
        self.pool.release(table.page_table[slot, : table.num_pages[slot]])
        table.deallocate(request)

    def _preempt(self, request: Request) -> None:
        """Put a running request at the front of the queue, with its output so far."""
        num_tokens = self.table.num_known_tokens[request.slot]
        request.token_ids = self.table.token_ids[request.slot, :num_tokens].copy()
        self._free(request)
        self.waiting.appendleft(request)
        self.num_preemptions += 1

    def _finish(self, request: Request, reason: str) -> None:
        if request.slot != EMPTY:
            self._free(request)
        del self._requests[request.params.id]
        version = request.weight_version or self.weight_version
        self._report(RequestFinished(request.params.id, reason, request.cached_tokens, version))
