"""The front process's end of the connection to the worker."""

import asyncio
import time
from collections.abc import Awaitable, Iterable
from itertools import count
from typing import Any

from nibbleflow.checkpoint.chat import ChatConfig
from nibbleflow.engine import messages
from nibbleflow.engine.messages import (
    Abort,
    Command,
    CommandReply,
    FrontMessage,
    RequestFinished,
    WorkerMessage,
)
from nibbleflow.engine.server.generation import Generation
from nibbleflow.engine.server.metrics import Metrics
from nibbleflow.engine.server.options import ServerOptions
from nibbleflow.errors import NibbleflowError, UsageError

GPU_HEALTH_TIMEOUT_SECONDS = 20
CPU_HEALTH_TIMEOUT_SECONDS = 300  # on a CPU, one step of a long prompt can take minutes


class EngineDownError(NibbleflowError):
    """The engine is starting, has failed or is too busy. A later try may work."""


class WorkerClient(asyncio.Protocol):
    """The protocol that sends requests and commands to the worker, and delivers what it sends back."""

    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self.ids = count()  # of requests and of commands
        self.metrics = Metrics()
        self._silent_since = time.monotonic()
        self.info: dict[str, Any] | None = None
        self.chat = ChatConfig()
        self.ready = asyncio.Event()
        self.failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # holds the cause
        self._decoder = messages.MessageDecoder()
        self._generations: dict[int, Generation] = {}
        # For each request that is still being tokenized: the rids that have been aborted meanwhile.
        self._early_aborts: list[set[str | None]] = []
        self._pending_commands: dict[int, asyncio.Future[CommandReply]] = {}

    def require_serving(self) -> dict[str, Any]:
        """Return the model info. Raise EngineDownError if the engine has failed or is still starting."""
        if self.failure.done():
            raise EngineDownError(self.failure.result())
        if self.info is None:
            raise EngineDownError("The engine is still starting.")
        return self.info

    @property
    def is_idle(self) -> bool:
        return not self._generations

    def require_health(self) -> None:
        """Raise EngineDownError if the worker has work, is not paused, and has been silent for too long."""
        on_cpu = self.require_serving()["execution"]["device"] == "cpu"
        default_timeout = CPU_HEALTH_TIMEOUT_SECONDS if on_cpu else GPU_HEALTH_TIMEOUT_SECONDS
        timeout = self._options.health_timeout or default_timeout
        silent_seconds = time.monotonic() - self._silent_since
        if silent_seconds > timeout and not (self.is_idle or self.metrics.load.paused):
            raise EngineDownError(f"The engine has work, and has been silent for {silent_seconds:.0f} s.")

    def require_capacity(self, num_generations: int) -> None:
        """Raise UsageError if so many generations can never fit, and EngineDownError if they do not now."""
        max_queued = self._options.max_queued_requests
        capacity = self.require_serving()["max_running_requests"] + max_queued
        if num_generations > capacity:
            raise UsageError(
                f"One request may ask for at most {capacity:,} generations, which fill the queue."
            )
        if len(self._generations) + num_generations > capacity:
            raise EngineDownError(
                f"The queue is full: it holds {max_queued:,} requests (--max-queued-requests)."
            )

    def send(self, outgoing: Iterable[FrontMessage]) -> None:
        """Send messages in one write, unless the worker has failed."""
        if not self.failure.done():
            self._transport.write(messages.encode(*outgoing))

    def submit(self, generations: list[Generation]) -> None:
        """Send the generations' requests to the worker, and track them until they finish."""
        self.require_capacity(len(generations))
        if self.is_idle:
            self._silent_since = time.monotonic()
        self.send(generation.request for generation in generations)
        self._generations.update((generation.request.id, generation) for generation in generations)

    def abort(self, generations: Iterable[Generation]) -> None:
        """Abort those of the generations that have not finished."""
        ids = [
            generation.request.id for generation in generations if generation.request.id in self._generations
        ]
        if ids:
            self.send([Abort(ids)])

    def abort_by_rid(self, rid: str | None) -> None:
        """Abort the requests that have this rid, or every request if it is None."""
        for aborted_rids in self._early_aborts:
            aborted_rids.add(rid)
        self.abort(generation for generation in self._generations.values() if rid in (None, generation.rid))

    async def admit(
        self, tokenizing: Awaitable[tuple[list[Generation], bool]]
    ) -> tuple[list[Generation], bool]:
        """Submit the generations that `tokenizing` returns, and apply the aborts that came while it ran."""
        aborted_rids: set[str | None] = set()
        self._early_aborts.append(aborted_rids)
        try:
            generations, as_list = await tokenizing
        finally:
            self._early_aborts = [other for other in self._early_aborts if other is not aborted_rids]
        self.submit(generations)
        self.abort(generation for generation in generations if aborted_rids & {None, generation.rid})
        return generations, as_list

    async def command(self, name: str, **arguments: Any) -> CommandReply:
        """Send a command to the worker, and wait for its reply."""
        self.require_serving()
        command = Command(next(self.ids), name, arguments)
        self.send([command])
        reply: asyncio.Future[CommandReply] = asyncio.get_running_loop().create_future()
        self._pending_commands[command.id] = reply
        return await reply

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.WriteTransport = transport  # type: ignore[assignment]

    def connection_lost(self, error: Exception | None) -> None:
        self.fail("The engine's worker process died. The system may have ended it for lack of memory.")

    def data_received(self, data: bytes) -> None:
        self._silent_since = time.monotonic()
        for message in self._decoder.feed(data):
            self._handle(message)

    def fail(self, cause: str) -> None:
        """Mark the engine as failed for good, and end every generation and command with the cause."""
        if self.failure.done():
            return
        self.failure.set_result(cause)
        for generation in self._generations.values():
            generation.end(EngineDownError(cause))
        for future in self._pending_commands.values():
            if not future.done():
                future.set_exception(EngineDownError(cause))
        self._generations.clear()
        self._pending_commands.clear()

    def _handle(self, message: WorkerMessage) -> None:
        if self.failure.done():
            return
        generations = self._generations
        match message:
            case messages.TokenOutputs(ids, tokens):
                batch = [generations[request_id] for request_id in ids]
                self.metrics.count_step(batch)
                at_stop_string = []
                for generation, token in zip(batch, tokens, strict=True):
                    if generation.add_token(token):
                        at_stop_string.append(generation)
                self.abort(at_stop_string)
            case messages.RequestStarted():
                generations[message.id].begin(message.cached_tokens, message.weight_version)
            case messages.LoadReport():
                self.metrics.load = message
            case messages.LogprobOutputs():
                for row, request_id in enumerate(message.ids):
                    if request_id in generations:  # a step runs ahead, and may score a request that has ended
                        generations[request_id].add_logprobs(message, row)
            case RequestFinished():
                generations[message.id].end(message)
                self.metrics.count_end(generations.pop(message.id))
            case messages.RequestRestarted():
                if not generations[message.id].restart():
                    self.send([Abort([message.id])])
            case CommandReply():
                future = self._pending_commands.pop(message.id)
                if not future.done():  # its client may have left
                    future.set_result(message)
            case messages.ModelInfoUpdate():
                name = self._options.served_model_name or message.info["model_path"]
                self.info = message.info | {"served_model_name": name}
                self.chat = ChatConfig(**message.chat)
                if not self.metrics.model_name:  # a new label would start new series
                    self.metrics.model_name = name
                self.ready.set()
            case messages.ProcessFailed():
                self.fail(message.message)
