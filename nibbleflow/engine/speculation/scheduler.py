"""Adds drafts to the steps that only decode, and moves each request past those that were right."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nibbleflow.engine.batch import Batch, SamplingBatch, build_verification_batch
from nibbleflow.engine.messages import LogprobOutputs, WorkerMessage
from nibbleflow.engine.requests import EMPTY
from nibbleflow.engine.scheduler import Scheduler, SchedulerLimits
from nibbleflow.engine.speculation.drafter import NO_ROW, Drafter
from nibbleflow.engine.speculation.governor import Governor
from nibbleflow.engine.speculation.verification import accepted_logprobs, accepted_rows
from nibbleflow.kernels.rope import PAGE_SIZE
from nibbleflow.kernels.upload import IntArray


class _Step(NamedTuple):
    """A step that has been scheduled and has not finished."""

    batch: Batch
    scheduled_at: float
    has_prompts: bool
    has_drafts: bool


class SpeculativeScheduler(Scheduler):
    """Schedules as if every draft will be wrong, and corrects the table once it knows better."""

    def __init__(
        self,
        limits: SchedulerLimits,
        enable_prefix_cache: bool,
        report: Callable[[WorkerMessage], None],
        read_routed_experts: Callable[[IntArray], IntArray] | None = None,
        *,
        drafter: Drafter,
        max_drafts: int,
    ) -> None:
        """`max_drafts` is for one request in one step."""
        super().__init__(limits, enable_prefix_cache, report, read_routed_experts)
        self._governor = Governor()
        self._drafter = drafter
        self._max_drafts = max_drafts
        self._steps: deque[_Step] = deque()
        self._last_rows = np.full(limits.max_running_requests, NO_ROW)  # by slot
        self._last_finish = 0.0

    def schedule(self, admit_new: bool, step_running: bool) -> Batch | None:
        """Return the next step's batch, or None if it depends on the running step's output."""
        if step_running and (
            self._steps[-1].has_drafts or (self._drafter.reads_last_step and self._wants_drafts())
        ):
            return None
        batch = super().schedule(admit_new, step_running)
        if batch is None:
            return None
        self._last_rows.fill(NO_ROW)
        return batch._replace(next_ids=self.table.token_ids[batch.token_slots, batch.inputs.positions + 1])

    def finish_step(
        self, sampling: SamplingBatch, sampled_ids: IntArray, logprobs: list[LogprobOutputs]
    ) -> None:
        """Report the rows that count, and tell the governor what the step has cost."""
        step = self._steps.popleft()
        now = time.perf_counter()
        seconds = now - max(step.scheduled_at, self._last_finish)
        self._last_finish = now
        if step.has_drafts:
            is_accepted = accepted_rows(self.table, sampling, step.batch.inputs.input_ids, sampled_ids)
            self._advance(sampling.slots, sampling.slots[is_accepted], seconds)
            logprobs = accepted_logprobs(logprobs, is_accepted[sampling.logprob_rows])
            sampled_ids = sampled_ids[is_accepted]
            sampling = sampling._replace(
                logits_indices=sampling.logits_indices[is_accepted],
                slots=sampling.slots[is_accepted],
                request_ids=sampling.request_ids[is_accepted],
                positions=sampling.positions[is_accepted],
            )
        elif not step.has_prompts:
            self._governor.record_plain(len(sampled_ids), seconds)
        super().finish_step(sampling, sampled_ids, logprobs)
        if not self._steps:
            is_running = self.table.request_id[sampling.slots] == sampling.request_ids
            np.maximum.at(self._last_rows, sampling.slots[is_running], sampling.logits_indices[is_running])

    def _wants_drafts(self) -> bool:
        """Say whether drafts would pay in the present batch."""
        num_requests = int(np.count_nonzero((self.table.request_id != EMPTY) & ~self.table.at_max_length))
        has_room = 0 < num_requests <= self._limits.max_draft_tokens
        return has_room and self._governor.allows_drafts(num_requests)

    def _build_batch(self, decode_slots: IntArray, prefill_slots: IntArray, chunk_lens: IntArray) -> Batch:
        scheduled_at = time.perf_counter()
        has_prompts = bool(len(prefill_slots))
        counts = np.zeros_like(decode_slots)
        if not has_prompts and self._wants_drafts():
            counts = self._write_drafts(decode_slots)
        has_drafts = bool(counts.any())
        if has_drafts:
            batch = build_verification_batch(self.table, decode_slots, counts)
        else:
            batch = super()._build_batch(decode_slots, prefill_slots, chunk_lens)
        self._steps.append(_Step(batch, scheduled_at, has_prompts, has_drafts))
        return batch

    def _write_drafts(self, slots: IntArray) -> IntArray:
        """Put drafts into the table behind these slots' tokens, and return how many each has."""
        table = self.table
        max_drafts = min(self._max_drafts, self._limits.max_draft_tokens // len(slots))
        max_counts = np.clip(table.max_length[slots] - table.num_tokens[slots] - 1, 0, max_drafts)
        self._grow_pages(slots, table.num_tokens[slots] + max_counts)
        max_counts = np.minimum(max_counts, table.num_pages[slots] * PAGE_SIZE - table.num_tokens[slots])
        drafts = self._drafter.draft(table, slots, max_counts, self._last_rows[slots])
        for slot, draft in zip(slots.tolist(), drafts, strict=True):
            table.token_ids[slot, table.num_tokens[slot] :][: len(draft)] = draft
        return np.array([len(draft) for draft in drafts])

    def _grow_pages(self, slots: IntArray, lengths: IntArray) -> None:
        """Give the slots pages for `lengths` tokens, unless that would bring a preemption nearer."""
        table = self.table
        num_missing = -(-lengths // PAGE_SIZE) - table.num_pages[slots]
        for index in np.flatnonzero(num_missing > 0).tolist():
            slot = slots[index]
            count = int(num_missing[index])
            if count + self.num_running <= self.pool.num_available:
                table.page_table[slot, table.num_pages[slot] :][:count] = self.pool.allocate(count)
                table.num_pages[slot] += count

    def _advance(self, all_slots: IntArray, accepted_slots: IntArray, seconds: float) -> None:
        """Count the right drafts as computed tokens. Both arrays name a slot once for each of its rows."""
        table = self.table
        slots, num_tokens = np.unique(accepted_slots, return_counts=True)
        table.num_computed_tokens[slots] += num_tokens - 1
        table.num_tokens[slots] += num_tokens - 1
        num_rows = np.bincount(all_slots)[slots]
        for slot, rows, tokens in zip(slots.tolist(), num_rows.tolist(), num_tokens.tolist(), strict=True):
            if rows > 1:
                request = table.requests[slot]
                request.num_verifications += 1
                request.num_drafts += rows - 1
                request.num_correct_drafts += tokens - 1
        if len(slots):
            self._governor.record_drafts(len(slots), len(accepted_slots), seconds)
