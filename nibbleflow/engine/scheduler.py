"""Decides what each step computes, by continuous batching with chunked prefill. It has no tensor code."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nibbleflow.engine.attention_plan import choose_shared_prefixes
from nibbleflow.engine.batch import Batch, build_batch
from nibbleflow.engine.messages import WorkerMessage
from nibbleflow.engine.pages import PagePool
from nibbleflow.engine.request_queue import RequestQueue
from nibbleflow.engine.requests import EMPTY, Request
from nibbleflow.kernels.rope import PAGE_SIZE
from nibbleflow.kernels.upload import IntArray


class SchedulerLimits(NamedTuple):
    """The sizes that bound a request, a step and the KV cache."""

    context_length: int
    max_running_requests: int
    max_prefill_tokens: int  # in one step
    num_pages: int  # counting the scratch page
    num_states: int = 0  # for a model that has them, counting the snapshots and NO_STATE
    max_draft_tokens: int = 0  # in one step

    @property
    def max_sampled_rows(self) -> int:
        """The most tokens that a step samples, and the most rows that it decodes."""
        return self.max_running_requests + self.max_draft_tokens


class Scheduler(RequestQueue):
    """Admits and batches requests on a paged KV cache, and preempts them when it is full."""

    def __init__(
        self,
        limits: SchedulerLimits,
        enable_prefix_cache: bool,
        report: Callable[[WorkerMessage], None],
        read_routed_experts: Callable[[IntArray], IntArray] | None = None,
    ) -> None:
        super().__init__(limits.max_running_requests, limits.context_length, report)
        self.pool = PagePool(limits.num_pages, enable_prefix_cache)
        self._limits = limits
        self._read_routed_experts = read_routed_experts  # by KV slot

    @property
    def cache_usage(self) -> float:
        usable_pages = self._limits.num_pages - 1  # without the scratch page
        return 1 - self.pool.num_available / usable_pages

    def reset_prefix_cache(self) -> None:
        self.pool.reset_prefix_cache()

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
        batch = self._build_batch(decode_slots, prefill_slots, chunk_lens)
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

    def _build_batch(self, decode_slots: IntArray, prefill_slots: IntArray, chunk_lens: IntArray) -> Batch:
        return build_batch(self.table, decode_slots, prefill_slots, chunk_lens)

    def _schedule_prefills(self, partial_slots: list[int], admit_new: bool) -> tuple[IntArray, IntArray]:
        """Spend the step's prefill budget on partly computed prompts, and then on waiting requests.

        Return the slots and the number of tokens that each computes.
        """
        token_budget = self._limits.max_prefill_tokens
        slots = []
        chunk_lens = []
        while token_budget:
            slot = partial_slots.pop() if partial_slots else self._admit(admit_new)
            if slot is None:
                break
            chunk_len = self._take_chunk(slot, token_budget)
            slots.append(slot)
            chunk_lens.append(chunk_len)
            token_budget -= chunk_len
        return np.array(slots, np.int64), np.array(chunk_lens, np.int64)

    def _take_chunk(self, slot: int, token_budget: int) -> int:
        """Return how many of its tokens a request computes in this step."""
        num_computed = int(self.table.num_computed_tokens[slot])
        chunk_len = min(token_budget, int(self.table.num_tokens[slot]) - num_computed)
        # A layer writes all of a step's keys before it attends, so the next request can share these now.
        self._cache_full_pages(self.table.requests[slot], num_computed + chunk_len)
        return chunk_len

    def _usable_prefix(self, request: Request) -> tuple[list[int], list[int]]:
        """Return the cached pages that a request need not compute, and the ids of their prefixes."""
        return self.pool.match_prefix(request.token_ids[: request.max_prefix_length])

    def _admit(self, admit_new: bool) -> int | None:
        """Give the first waiting request its pages and a slot. Return the slot, or None if it must wait."""
        if not self.waiting or not self.table.free_slots:
            return None
        request = self.waiting[0]
        if not (admit_new or request.started):
            return None
        cached_pages, prefix_ids = self._usable_prefix(request)
        num_new_pages = -(-len(request.token_ids) // PAGE_SIZE) - len(cached_pages)
        # One page is kept back for each running request, or admitting would lead straight to preempting.
        num_required = num_new_pages + self.pool.count_evictable(cached_pages) + self.num_running
        if num_required > self.pool.num_available:
            return None

        self.waiting.popleft()
        self.pool.acquire(cached_pages)
        request.prefix_id = prefix_ids[-1]
        request.num_cached_pages = len(cached_pages)
        pages = cached_pages + self.pool.allocate(num_new_pages)
        return self._allocate(request, pages, len(cached_pages) * PAGE_SIZE)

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
        self._keep_routed_experts(request, min(num_tokens, int(table.num_known_tokens[slot]) - 1))
        self.pool.release(table.page_table[slot, : table.num_pages[slot]])
        table.deallocate(request)

    def _keep_routed_experts(self, request: Request, num_tokens: int) -> None:
        """Read a request's routing before it loses its pages. What was read before a preemption stands."""
        start = request.next_routed_position
        if start is None or start >= num_tokens or not self._read_routed_experts:
            return
        positions = np.arange(start, num_tokens)
        pages = self.table.page_table[request.slot, positions // PAGE_SIZE]
        request.routed_experts += self._read_routed_experts(
            pages * PAGE_SIZE + positions % PAGE_SIZE
        ).tobytes()
        request.next_routed_position = num_tokens
