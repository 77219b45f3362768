"""Uvicorn's server, with a bound on every wait for a client and an orderly end."""

import asyncio
import logging
import socket
import time
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from nibbleflow.engine.keepalive import drop_if_unresponsive
from nibbleflow.engine.server.worker_client import WorkerClient

log = logging.getLogger(__name__)
BACKLOG = 16384
CLIENT_SECONDS = 300  # for which a client may be idle, read nothing, or be out of reach
FLUSH_SECONDS = 3  # for the last replies to reach their clients
POLL_SECONDS = 0.05
WATCH_SECONDS = 5


class HttpServer(uvicorn.Server):
    """A server that ends when its worker fails, or after a grace period when it gets a signal."""

    def __init__(self, app: ASGIApp, worker: WorkerClient, grace_seconds: float) -> None:
        config = uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            backlog=BACKLOG,
            timeout_keep_alive=CLIENT_SECONDS,
            timeout_graceful_shutdown=FLUSH_SECONDS,
        )
        super().__init__(config)
        self.failure: str | None = None  # why the worker failed, if that is what ended the server
        self._worker = worker
        self._grace_seconds = grace_seconds
        self._num_signals = 0
        self._idle_since: dict[tuple[Any, Any], float] = {}  # by connection and its last request

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begin to stop. A signal is an ordinary way to stop a server, so it is not raised again."""
        self._num_signals += 1

    async def run_on(self, listener: socket.socket) -> None:
        """Answer HTTP until a signal comes or the worker fails."""
        drop_if_unresponsive(listener, CLIENT_SECONDS)
        helpers = [asyncio.create_task(self._stop_when_due()), asyncio.create_task(self._watch())]
        await self.serve([listener])
        for helper in helpers:
            helper.cancel()
        if cancelled_requests := self.server_state.tasks:  # each still has its 503 to send
            await asyncio.wait(cancelled_requests, timeout=1)

    async def _stop_when_due(self) -> None:
        """Wait for a reason to stop. After a signal, running requests get the grace period to finish."""
        worker = self._worker
        while not (self._num_signals or worker.failure.done()):
            await asyncio.wait([worker.failure], timeout=POLL_SECONDS)
        worker.is_stopping = True
        deadline = time.monotonic() + self._grace_seconds
        # Chats that are being rendered and replies that are being sent count too, though the worker is idle.
        open_requests = set(self.server_state.tasks)
        if open_requests and not worker.failure.done():
            log.info("Stopping. Running requests have %g s, or until another signal.", self._grace_seconds)
        while open_requests and not worker.failure.done():
            if self._num_signals > 1 or time.monotonic() >= deadline:
                break
            _, open_requests = await asyncio.wait(open_requests, timeout=POLL_SECONDS)
        if worker.failure.done():
            self.failure = worker.failure.result()
        worker.shut_down()
        self.should_exit = True

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            self._worker.fail_if_stuck()
            self._close_idle_connections()

    def _close_idle_connections(self) -> None:
        """Close connections that never finish a request's headers, which uvicorn's timeout overlooks."""
        now = time.monotonic()
        idle_since = {}
        for connection in list(self.server_state.connections):
            last_request = getattr(connection, "cycle", None)
            if last_request is None or last_request.response_complete:
                key = (connection, last_request)
                idle_since[key] = self._idle_since.get(key, now)
                if now - idle_since[key] > CLIENT_SECONDS:
                    connection.transport.close()
        self._idle_since = idle_since
