"""Keeps one update open at a time, whichever way it comes in, and commits it for a caller who may leave."""

import asyncio

from starlette.types import Receive

from nibbleflow.engine.messages import CommandReply, PushKind
from nibbleflow.engine.server.generation_service import client_leaves
from nibbleflow.engine.server.training.update import Update, UpdateError
from nibbleflow.engine.server.worker_client import WorkerClient

REPLACED = "A newer update has replaced this one."


class Updates:
    """The latest update. A new one replaces an open one, so that a dead trainer does not block the next."""

    def __init__(self, worker: WorkerClient, timeout: float) -> None:
        self.worker = worker
        self.timeout = timeout
        self._latest: Update | None = None

    def begin(
        self, kind: PushKind, weight_version: str | None = None, aborts_requests: bool = False
    ) -> Update:
        if self._latest and self._latest.is_open:
            self._latest.abandon(REPLACED)
        self._latest = Update(self.worker, kind, self.timeout)
        self._latest.weight_version = weight_version
        self._latest.aborts_requests = aborts_requests
        return self._latest

    def find(self, update_id: str) -> Update:
        if not (self._latest and self._latest.id == update_id):
            raise UpdateError(REPLACED)
        return self._latest


async def commit_unless_left(update: Update, receive: Receive) -> CommandReply:
    """Commit an update, but give it up if its caller disconnects while it waits for running requests."""

    async def watch_caller() -> None:
        await client_leaves(receive)
        update.abandon("Its caller has left.")

    watcher = asyncio.create_task(watch_caller())
    try:
        return await update.commit()
    finally:
        watcher.cancel()
