"""Continuous batching: decides what each step computes. No tensor code."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from nibbleflow.checkpoint.description import MAX_END_TOKENS
from nibbleflow.engine.batch import Batch, SamplingBatch, build_batch, choose_prefixes
from nibbleflow.engine.messages import (
    MAX_STOP_TOKENS,
    Finished,
    GenerateRequest,
    Restarted,
    Started,
    Tokens,
    WorkerMessage,
)
from nibbleflow.engine.pages import PagePool
from nibbleflow.engine.requests import EMPTY, Request, RequestTable
from nibbleflow.kernels.rope import PAGE_SIZE
from nibbleflow.kernels.sampling import FAILED
from nibbleflow.kernels.upload import Ints


class SchedulerLimits(NamedTuple):
    context: int
    running: int
    prefill_tokens: int
    pages: int


class Scheduler:
    def __init__(
        self, limits: SchedulerLimits, share_prefixes: bool, report: Callable[[WorkerMessage], None]
    ) -> None:
        self.pool = PagePool(limits.pages, share_prefixes)
        self.table = RequestTable(limits.running, limits.context, MAX_STOP_TOKENS + MAX_END_TOKENS)
        self.waiting: deque[Request] = deque()
        self.weight_version = ""
        self.end_tokens: tuple[int, ...] = ()
        self.preemptions = 0
        self._limits = limits
        self._report = report
        self._requests: dict[int, Request] = {}

    @property
    def unfinished(self) -> int:
        return len(self._requests)

    @property
    def running(self) -> int:
        return len(self.table.requests)

    @property
    def has_started_requests(self) -> bool:
        return bool(self.running or (self.waiting and self.waiting[0].started))

    def add(self, params: GenerateRequest) -> None:
        self._requests[params.id] = Request(params)
        self.waiting.append(self._requests[params.id])

    def schedule(self, admit_new: bool, step_running: bool) -> Batch | None:
        """May be called while one earlier step is still running, whose tokens it then refers to by row."""
        table = self.table
        while True:
            slots = np.flatnonzero((table.id != EMPTY) & ~table.exhausted)
            growing = slots[table.computed[slots] == table.held[slots] * PAGE_SIZE]
            if len(growing) <= self.pool.available:
                break
            if step_running:  # a request can only be put back once all of its tokens are known
                return None
            self._preempt(next(reversed(table.requests.values())))
        table.pages[growing, table.held[growing]] = self.pool.take(len(growing))
        table.held[growing] += 1

        remaining = table.length[slots] - table.computed[slots]
        decoding = slots[remaining == 1]
        prefilling, chunks = self._fill_with_prompts(slots[remaining > 1].tolist(), admit_new)
        if not len(decoding) and not len(prefilling):
            return None
        batch = build_batch(table, decoding, prefilling, chunks)
        table.computed[decoding] += 1
        table.computed[prefilling] += chunks
        if len(prefilling):
            choose_prefixes(table, np.flatnonzero(table.id != EMPTY), self.pool.users)
        drawing = batch.sampling.slots
        table.tokens[drawing, batch.sampling.positions] = -1 - np.arange(len(drawing))
        table.length[drawing] += 1
        table.exhausted[drawing] = table.length[drawing] >= table.limit[drawing]
        return batch

    def complete(self, sampling: SamplingBatch, sampled: Ints) -> None:
        table = self.table
        alive = table.id[sampling.slots] == sampling.ids  # others ended while this step ran
        slots = sampling.slots[alive]
        positions = sampling.positions[alive]
        tokens = sampled[alive]
        table.tokens[slots, positions] = tokens
        table.known[slots] = positions + 1
        failed = tokens == FAILED
        wanted = ~failed & (positions < table.limit[slots])
        if wanted.any():
            self._report(Tokens(table.id[slots[wanted]].tolist(), tokens[wanted].tolist()))
        stopped = wanted & (table.stop_tokens[slots] == tokens[:, None]).any(axis=1)
        for row in np.flatnonzero(failed | stopped | (positions + 1 >= table.limit[slots])).tolist():
            reason = "error" if failed[row] else "stop" if stopped[row] else "length"
            self._finish(table.requests[int(slots[row])], reason)

    def abort(self, ids: Iterable[int] | None) -> None:
        chosen = [
            self._requests[i]
            for i in dict.fromkeys(self._requests if ids is None else ids)
            if i in self._requests
        ]
        queued = {request for request in chosen if request.slot == EMPTY}
        if queued:
            self.waiting = deque(request for request in self.waiting if request not in queued)
        for request in chosen:
            self._finish(request, "abort")

    def retract(self) -> None:
        """Puts every running request back in the queue. No step may be running."""
        for request in reversed(list(self.table.requests.values())):
            self._preempt(request)

    def restart_started(self) -> None:
        """After a reload: what retracted requests produced so far came from other weights."""
        for request in self.waiting:
            if request.weight_version is not None:
                self._report(Restarted(request.params.id))
                request.restart()

    def _fill_with_prompts(self, unfinished: list[int], admit_new: bool) -> tuple[Ints, Ints]:
        table = self.table
        budget = self._limits.prefill_tokens
        slots = []
        chunks = []
        while budget and (slot := unfinished.pop() if unfinished else self._admit(admit_new)) is not None:
            chunk = min(budget, int(table.length[slot] - table.computed[slot]))
            # A layer writes all of a step's keys before it attends, so the next request can share these now.
            self._publish(table.requests[slot], int(table.computed[slot]) + chunk)
            slots.append(slot)
            chunks.append(chunk)
            budget -= chunk
        return np.array(slots, np.int64), np.array(chunks, np.int64)

    def _admit(self, admit_new: bool) -> int | None:
        if not (self.waiting and self.table.free and (admit_new or self.waiting[0].started)):
            return None
        request = self.waiting[0]
        shared, prefix = self.pool.match(request.tokens[: request.reusable_tokens])
        fresh = -(-len(request.tokens) // PAGE_SIZE) - len(shared)
        # One page is kept back for each running request, or admitting would lead straight to preempting.
        if fresh + self.pool.idle_among(shared) + self.running > self.pool.available:
            return None
        self.waiting.popleft()
        self.pool.hold(shared)
        request.prefix = prefix
        request.published_pages = len(shared)
        if not request.started:
            request.weight_version = self.weight_version
            request.cached_tokens = len(shared) * PAGE_SIZE
            self._report(Started(request.params.id, request.cached_tokens, self.weight_version))
        stop_tokens = [] if request.params.ignore_eos else [*request.params.stop_token_ids, *self.end_tokens]
        return self.table.allocate(
            request, shared + self.pool.take(fresh), len(shared) * PAGE_SIZE, stop_tokens
        )

    def _publish(self, request: Request, tokens: int) -> None:
        first = request.published_pages
        last = tokens // PAGE_SIZE
        if last > first:
            content = self.table.tokens[request.slot, first * PAGE_SIZE : last * PAGE_SIZE]
            request.prefix = self.pool.publish(
                request.prefix, content, self.table.pages[request.slot, first:last]
            )
            request.published_pages = last

    def _vacate(self, request: Request) -> None:
        table = self.table
        slot = request.slot
        self._publish(request, int(min(table.computed[slot], table.known[slot])))
        self.pool.release(table.pages[slot, : table.held[slot]])
        table.deallocate(request)

    def _preempt(self, request: Request) -> None:
        request.tokens = self.table.tokens[request.slot, : self.table.known[request.slot]].copy()
        self._vacate(request)
        self.waiting.appendleft(request)
        self.preemptions += 1

    def _finish(self, request: Request, reason: str) -> None:
        if request.slot != EMPTY:
            self._vacate(request)
        del self._requests[request.params.id]
        version = request.weight_version or self.weight_version
        self._report(Finished(request.params.id, reason, request.cached_tokens, version))
