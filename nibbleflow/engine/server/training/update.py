"""The front process's end of a push: the one open update, its buffer and its steps."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nibbleflow.engine.memory.handle import BucketEntry, BufferHandle
from nibbleflow.engine.messages import BUILTIN_ONLY, CommandReply, PushKind
from nibbleflow.engine.server.worker_client import WorkerClient
from nibbleflow.errors import NibbleflowError

LARGEST_ITEM_BYTES = 4  # of a weight
SLACK_BYTES = 64 << 20  # for padding, and for tensors that no engine uses


class UpdateError(NibbleflowError):
    """An update, or a call that is part of one, is refused. The live weights are as they were."""


class Update:
    """One transaction. It ends at its commit, at its first failure, or when its sender falls silent."""

    def __init__(self, worker: WorkerClient, kind: PushKind, timeout: float) -> None:
        worker.require_accepting()
        require_pushes(worker)
        self.id = secrets.token_hex(8)  # a sender that outlives its server must not match the next one's
        self.weight_version: str | None = None
        self.aborts_requests = False
        self._worker = worker
        self._timeout = timeout
        self._command_id, self._outcome = worker.start_command("push", kind=kind)
        self._outcome.add_done_callback(self._on_outcome)
        self._is_closing = False  # it has been told to commit or to give up
        self._handles: list[BufferHandle] = []
        self._missing: str | None = None  # a tensor that has not come yet
        self._num_calls = 0
        self._timer = self._start_timer()

    @property
    def is_open(self) -> bool:
        return not (self._is_closing or self._outcome.done())

    @property
    def is_committed(self) -> bool:
        outcome = self._outcome
        return outcome.done() and not outcome.exception() and outcome.result().success

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the update from timing out during a call."""
        self._num_calls += 1
        self._timer.cancel()
        try:
            yield
        finally:
            self._num_calls -= 1
            if not self._num_calls and self.is_open:
                self._timer = self._start_timer()

    async def share_buffer(self, min_bytes: int, on_gpu: bool) -> list[BufferHandle]:
        """Return each rank's buffer. A new one, made if this one is too small, ends the use of the old."""
        if not self.is_open:
            raise await self.failure()
        current = self._handles[0] if self._handles else None
        if current is None or current.slot_bytes < min_bytes or bool(current.gpu) != on_gpu:
            if min_bytes > max_bucket_bytes(self._worker):
                self.abandon(f"A bucket of {min_bytes:,} bytes is larger than the whole model.")
            results = await self._step("share_buffer", min_bytes=min_bytes, on_gpu=on_gpu)
            self._handles = [BufferHandle(*result["handle"]) for result in results]
        return self._handles

    async def stage(self, slot: int, entries: list[BucketEntry]) -> bool:
        """Stage the tensors in a slot, which is then free again. Return whether the model is complete."""
        results = await self._step("stage", slot=slot, entries=[list(entry) for entry in entries])
        self._missing = results[0]["missing"]
        return results[0]["is_complete"]

    async def commit(self) -> CommandReply:
        """Serve the staged weights, and return the worker's reply. Raise UpdateError if it refuses."""
        await self._step(
            "finish", weight_version=self.weight_version, abort_all_requests=self.aborts_requests
        )
        reply = await asyncio.shield(self._outcome)
        if not reply.success:
            raise UpdateError(reply.message)
        self._worker.metrics.reload_seconds = reply.details["seconds"]["total"]
        return reply

    def abandon(self, reason: str | None) -> None:
        """Give the update up, unless its commit has begun. Without a reason, no failure is logged."""
        if not self._outcome.done():
            self._is_closing = True
            self._worker.cancel_command(self._command_id, reason)

    async def failure(self) -> UpdateError:
        """Wait for the end of an update that is no longer open, and return why a further call is refused."""
        reply = await asyncio.shield(self._outcome)
        return UpdateError("The update has already been committed." if reply.success else reply.message)

    async def _step(self, step: str, **arguments: Any) -> list[dict[str, Any]]:
        if not self.is_open:
            raise await self.failure()
        if step == "finish":
            self._is_closing = True
        with self.in_use():
            reply = await self._worker.command(
                "push_step", push=self._command_id, step=step, arguments=arguments
            )
        if not reply.success:
            raise await self.failure()
        return reply.details["ranks"]

    def _start_timer(self) -> asyncio.TimerHandle:
        reason = f"Nothing came from the trainer for {self._timeout:g} s (--weight-update-timeout)."
        if self._missing:
            reason += f" It had not sent {self._missing}."
        return asyncio.get_running_loop().call_later(self._timeout, self.abandon, reason)

    def _on_outcome(self, outcome: "asyncio.Future[CommandReply]") -> None:
        self._timer.cancel()
        outcome.exception()  # or asyncio logs an engine's failure that no call was waiting to hear of


def require_pushes(worker: WorkerClient) -> dict[str, Any]:
    """Return what the engine says about pushes. Raise UpdateError if it takes none."""
    if push_info := worker.require_serving()["push"]:
        return push_info
    raise UpdateError(BUILTIN_ONLY)


def max_bucket_bytes(worker: WorkerClient) -> int:
    """Return a size that no sound bucket exceeds, even if it has a tied head too."""
    return 2 * LARGEST_ITEM_BYTES * require_pushes(worker)["num_parameters"] + SLACK_BYTES
