"""The life of a request, from the queue to its end, whatever holds its cache."""

import base64
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable

import numpy as np

from nibbleflow.checkpoint.description import MAX_EOS_TOKENS
from nibbleflow.engine.batch import SamplingBatch
from nibbleflow.engine.messages import (
    MAX_STOP_TOKENS,
    GenerateRequest,
    LogprobOutputs,
    RequestFinished,
    RequestRestarted,
    RequestStarted,
    TokenOutputs,
    WorkerMessage,
)
from nibbleflow.engine.requests import EMPTY, Request, RequestTable
from nibbleflow.kernels.sampling import FAILED
from nibbleflow.kernels.upload import IntArray


class RequestQueue(ABC):
    """Queues, preempts and finishes requests. Their output goes to `report` as messages."""

    def __init__(
        self, max_running_requests: int, context_length: int, report: Callable[[WorkerMessage], None]
    ) -> None:
        self.table = RequestTable(max_running_requests, context_length, MAX_STOP_TOKENS + MAX_EOS_TOKENS + 1)
        self.waiting: deque[Request] = deque()  # preempted requests come first
        self.weight_version = ""
        self.eos_token_ids: tuple[int, ...] = ()  # the model's EOS token ids
        self.num_preemptions = 0
        self._report = report
        self._requests: dict[int, Request] = {}  # waiting and running, by id

    @property
    @abstractmethod
    def cache_usage(self) -> float:
        """The fraction of the KV cache that is in use."""

    @abstractmethod
    def reset_prefix_cache(self) -> None:
        """Forget all that was computed for earlier requests."""

    @abstractmethod
    def _free(self, request: Request) -> None:
        """Release a running request's slot and its part of the cache."""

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

    def started_requests(self) -> list[Request]:
        """List the requests that are running or have been preempted."""
        return [request for request in self._requests.values() if request.started]

    def is_unfinished(self, request_id: int) -> bool:
        return request_id in self._requests

    def add_request(self, params: GenerateRequest) -> None:
        request = Request(params)
        self._requests[params.id] = request
        self.waiting.append(request)

    def finish_step(
        self, sampling: SamplingBatch, sampled_ids: IntArray, logprobs: list[LogprobOutputs]
    ) -> None:
        """Report a step's output, record its tokens, and finish the requests that they end."""
        for message in logprobs:
            self._report(message)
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

    def _allocate(self, request: Request, pages: list[int], num_cached_tokens: int) -> int:
        """Give a request that has left the queue a slot, and return that slot."""
        if not request.started:
            request.weight_version = self.weight_version
            request.cached_tokens = num_cached_tokens
            self._report(RequestStarted(request.params.id, request.cached_tokens, self.weight_version))
        params = request.params
        stop_token_ids = [] if params.ignore_eos else [*params.stop_token_ids, *self.eos_token_ids]
        return self.table.allocate(request, pages, num_cached_tokens, stop_token_ids)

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
        finished = RequestFinished(request.params.id, reason, request.cached_tokens, version)
        if request.next_routed_position is not None:
            finished.routed_experts = base64.b64encode(request.routed_experts).decode()
        finished.num_verifications = request.num_verifications
        finished.num_drafts = request.num_drafts
        finished.num_correct_drafts = request.num_correct_drafts
        self._report(finished)
