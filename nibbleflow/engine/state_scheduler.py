"""Schedules a model whose layers keep a state for each request, beside the paged cache.

A cached prefix is of use to such a model only if the state at its end was saved. So a prompt's chunk ends
where the prompt is seen to share a prefix with another, and leaves its state in a snapshot's slot.
"""

from collections import OrderedDict
from collections.abc import Callable

import numpy as np

from nibbleflow.engine.batch import Batch
from nibbleflow.engine.messages import WorkerMessage
from nibbleflow.engine.requests import EMPTY, Request
from nibbleflow.engine.scheduler import Scheduler, SchedulerLimits
from nibbleflow.kernels.delta_net import NO_STATE
from nibbleflow.kernels.rope import PAGE_SIZE
from nibbleflow.kernels.upload import IntArray

FIRST_REQUEST_STATE = NO_STATE + 1  # the running requests' slots come next, and then the snapshots'
MIN_SAVED_PAGES = 2  # a shorter stretch is cheaper to compute again than to spend a step and a slot on
MAX_DEFERRED = 256  # requests that one step looks past


class StateScheduler(Scheduler):
    """A scheduler that also says where each request's state is read from, and where it is written."""

    def __init__(
        self,
        limits: SchedulerLimits,
        enable_prefix_cache: bool,
        report: Callable[[WorkerMessage], None],
        read_routed_experts: Callable[[IntArray], IntArray] | None = None,
    ) -> None:
        super().__init__(limits, enable_prefix_cache, report, read_routed_experts)
        self._saves_states = enable_prefix_cache
        first_snapshot = FIRST_REQUEST_STATE + limits.max_running_requests
        self._free_snapshots = list(range(first_snapshot, limits.num_states))
        self._snapshots: OrderedDict[int, int] = (
            OrderedDict()
        )  # slots by prefix id, least recently used first
        # By a request's slot: where its state is now, and the lengths at which it is yet to be saved.
        self._sources = np.full(limits.max_running_requests, NO_STATE, np.int64)
        self._stops: dict[int, list[int]] = {}
        # Of the step being scheduled: the snapshots that it writes, and the requests that wait for them.
        self._written: dict[int, int] = {}  # by the slot of the request that writes each
        self._deferred: list[Request] = []

    def reset_prefix_cache(self) -> None:
        super().reset_prefix_cache()
        self._free_snapshots += self._snapshots.values()
        self._snapshots.clear()

    def _build_batch(self, decode_slots: IntArray, prefill_slots: IntArray, chunk_lens: IntArray) -> Batch:
        batch = super()._build_batch(decode_slots, prefill_slots, chunk_lens)
        slots = np.concatenate([decode_slots, prefill_slots])
        sources = self._sources[slots]
        self._sources[slots] = FIRST_REQUEST_STATE + slots
        self._sources[list(self._written)] = list(self._written.values())
        self._written.clear()
        return batch._replace(
            inputs=batch.inputs._replace(state_sources=sources, state_targets=self._sources[slots])
        )

    def _schedule_prefills(self, partial_slots: list[int], admit_new: bool) -> tuple[IntArray, IntArray]:
        chunks = super()._schedule_prefills(partial_slots, admit_new)
        self.waiting.extendleft(reversed(self._deferred))
        self._deferred.clear()
        return chunks

    def _take_chunk(self, slot: int, token_budget: int) -> int:
        """Take a chunk that ends at the request's next stop, if not before. Save the state there."""
        stops = self._stops[slot]
        to_stop = stops[0] - int(self.table.num_computed_tokens[slot]) if stops else token_budget
        chunk_len = super()._take_chunk(slot, min(token_budget, to_stop))
        if stops and chunk_len == to_stop:
            del stops[0]
            self._save(slot)
        return chunk_len

    def _admit(self, admit_new: bool) -> int | None:
        """Admit the first waiting request that need not wait for a snapshot which this step writes."""
        while self._written and self.waiting and self._awaits_snapshot(self.waiting[0]):
            if len(self._deferred) == MAX_DEFERRED:
                return None
            self._deferred.append(self.waiting.popleft())
        return super()._admit(admit_new)

    def _usable_prefix(self, request: Request) -> tuple[list[int], list[int]]:
        pages, prefix_ids = super()._usable_prefix(request)
        depth = self._saved_depth(prefix_ids)
        return pages[:depth], prefix_ids[: depth + 1]

    def _allocate(self, request: Request, pages: list[int], num_cached_tokens: int) -> int:
        stops = self._choose_stops(request, num_cached_tokens // PAGE_SIZE)
        slot = super()._allocate(request, pages, num_cached_tokens)
        self._stops[slot] = stops
        self._sources[slot] = NO_STATE
        if num_cached_tokens:
            self._snapshots.move_to_end(request.prefix_id)
            self._sources[slot] = self._snapshots[request.prefix_id]
        return slot

    def _saved_depth(self, prefix_ids: list[int]) -> int:
        """Return the pages of the longest of these prefixes that has a snapshot."""
        return next(
            (depth for depth in range(len(prefix_ids) - 1, 0, -1) if prefix_ids[depth] in self._snapshots), 0
        )

    def _awaits_snapshot(self, request: Request) -> bool:
        _, prefix_ids = self._usable_prefix(request)
        return self._snapshots.get(prefix_ids[-1]) in self._written.values()

    def _choose_stops(self, request: Request, num_cached_pages: int) -> list[int]:
        """List the lengths at which a prompt parts from an earlier one, and from the next in the queue."""
        if not self._saves_states or request.started:  # a preempted request would only find its own pages
            return []
        prompt = request.token_ids[:-1]
        depths = [len(self.pool.match_prefix(prompt)[0])]
        if self.waiting:
            following = self.waiting[0]
            depths.append(
                _common_length(prompt, following.token_ids[: following.max_prefix_length]) // PAGE_SIZE
            )
        stops = []
        for depth in sorted(depths):
            if depth >= num_cached_pages + MIN_SAVED_PAGES:
                stops.append(depth * PAGE_SIZE)
                num_cached_pages = depth
        return stops

    def _save(self, slot: int) -> None:
        """Direct a chunk's last state to a snapshot, unless there is one already or none can be spared."""
        prefix_id = self.table.requests[slot].prefix_id
        if prefix_id in self._snapshots:
            return
        if not self._free_snapshots:
            in_use = {*self._sources[self.table.request_id != EMPTY].tolist(), *self._written.values()}
            oldest = next((key for key, snapshot in self._snapshots.items() if snapshot not in in_use), None)
            if oldest is None:
                return
            self._free_snapshots.append(self._snapshots.pop(oldest))
        self._snapshots[prefix_id] = self._free_snapshots.pop()
        self._written[slot] = self._snapshots[prefix_id]


def _common_length(first: IntArray, second: IntArray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
