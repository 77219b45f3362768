"""The front process's end of the connection to the worker."""

import asyncio
import time
from collections import deque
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
from nibbleflow.engine.server.pacing import Pacer
from nibbleflow.engine.server.replies import SHUTTING_DOWN
from nibbleflow.errors import NibbleflowError, UsageError

GPU_HEALTH_TIMEOUT_SECONDS = 20
CPU_HEALTH_TIMEOUT_SECONDS = 300  # on a CPU, one step of a long prompt can take minutes
MIN_STUCK_SECONDS = 600
HEALTH_TIMEOUTS_UNTIL_STUCK = 10
REQUESTS_PER_LINE = 8
WRITE_BYTES = 4 << 20
STEP_OUTPUTS = (messages.TokenOutputs, messages.LogprobOutputs)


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
        self.is_stopping = False
        self._decoder = messages.MessageDecoder()
        self._unhandled: deque[WorkerMessage] = deque()
        self._unsent: deque[bytes] = deque()  # the transport would copy a large request all at once
        self._can_write = True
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

    @property
    def has_work(self) -> bool:
        """Whether the worker owes an answer to a command, or to a request while it is not paused."""
        return bool(self._pending_commands) or not (self.is_idle or self.metrics.load.is_halted)

    def require_accepting(self) -> None:
        """Raise EngineDownError unless the engine takes new work."""
        self.require_serving()
        if self.is_stopping:
            raise EngineDownError(SHUTTING_DOWN)

    def require_health(self) -> None:
        """Raise EngineDownError if the worker has work, and has been silent for too long."""
        self.require_accepting()
        if complaint := self._silence_beyond(self._health_timeout):
            raise EngineDownError(complaint)

    def fail_if_stuck(self) -> None:
        """Fail for good if the worker's silence has lasted many times as long as /health allows."""
        if self.info is None or self.failure.done():
            return
        limit = max(MIN_STUCK_SECONDS, HEALTH_TIMEOUTS_UNTIL_STUCK * self._health_timeout)
        if complaint := self._silence_beyond(limit):
            self.fail(complaint)

    @property
    def _health_timeout(self) -> float:
        on_cpu = self.require_serving()["execution"]["device"] == "cpu"
        default_timeout = CPU_HEALTH_TIMEOUT_SECONDS if on_cpu else GPU_HEALTH_TIMEOUT_SECONDS
        return self._options.health_timeout or default_timeout

    def _silence_beyond(self, seconds: float) -> str | None:
        silent_seconds = time.monotonic() - self._silent_since
        if silent_seconds > seconds and self.has_work:
            return f"The engine has work, and has been silent for {silent_seconds:.0f} s."
        return None

    def require_capacity(self, num_generations: int) -> None:
        """Raise UsageError if so many generations can never fit, and EngineDownError if they do not now."""
        self.require_accepting()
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
        """Send messages as one line, unless the worker has failed."""
        if not self.failure.done():
            self._write([messages.encode(*outgoing)])

    def _write(self, pieces: Iterable[bytes]) -> None:
        """Queue bytes for the worker, and hand the transport as many as it has room for."""
        self._unsent += pieces
        while self._unsent and self._can_write and not self._transport.is_closing():
            self._transport.write(self._unsent.popleft())

    def pause_writing(self) -> None:
        self._can_write = False

    def resume_writing(self) -> None:
        self._can_write = True
        self._write([])

    def _submit(self, generations: list[Generation], pieces: list[bytes]) -> None:
        """Send the generations' encoded requests to the worker, and track them until they finish."""
        self.require_capacity(len(generations))
        if not self.has_work:
            self._silent_since = time.monotonic()
        self._write(pieces)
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
            pieces = await _encode_requests(generations)
        finally:
            self._early_aborts = [other for other in self._early_aborts if other is not aborted_rids]
        self._submit(generations, pieces)
        self.abort(generation for generation in generations if aborted_rids & {None, generation.rid})
        return generations, as_list

    async def command(self, name: str, **arguments: Any) -> CommandReply:
        """Send a command to the worker, and wait for its reply."""
        _, reply = self.start_command(name, **arguments)
        return await reply

    def start_command(self, name: str, **arguments: Any) -> tuple[int, asyncio.Future[CommandReply]]:
        """Send a command to the worker, and return its id and its future reply."""
        self.require_serving()
        if not self.has_work:
            self._silent_since = time.monotonic()
        command = Command(next(self.ids), name, arguments)
        self.send([command])
        reply: asyncio.Future[CommandReply] = asyncio.get_running_loop().create_future()
        self._pending_commands[command.id] = reply
        return command.id, reply

    def cancel_command(self, command_id: int, reason: str | None) -> None:
        """Have the worker give up a reload or a checksum. It answers that command either way."""
        self.send([Command(command_id, "cancel", {"reason": reason})])

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.Transport = transport  # type: ignore[assignment]

    def connection_lost(self, error: Exception | None) -> None:
        self.fail("The engine's worker process died. The system may have ended it for lack of memory.")

    def data_received(self, data: bytes) -> None:
        self._silent_since = time.monotonic()
        self._unhandled += self._decoder.feed(data)
        self._handle_received()

    def _handle_received(self) -> None:
        """Handle the worker's messages. If that takes long, stop reading and go on in the next turn."""
        pacer = Pacer()
        while self._unhandled:
            self._handle(self._unhandled.popleft())
            # Only these are safe to stop before: a last token must not be seen without its request's end.
            is_at_break = self._unhandled and isinstance(self._unhandled[0], STEP_OUTPUTS)
            if is_at_break and pacer.is_due:
                self._silent_since = time.monotonic()
                self._transport.pause_reading()
                asyncio.get_running_loop().call_later(pacer.rest_seconds, self._handle_received)
                return
        self._transport.resume_reading()

    def shut_down(self) -> None:
        """End every generation and command with a 503, and cancel the commands, since none is awaited."""
        for command_id in self._pending_commands:
            self.cancel_command(command_id, SHUTTING_DOWN)
        self.fail(SHUTTING_DOWN)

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
                self.metrics.set_load(message)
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


async def _encode_requests(generations: list[Generation]) -> list[bytes]:
    """Encode requests in pieces. Up to WRITE_BYTES stay in one, so that they start in the same step."""
    pieces = []
    piece = bytearray()
    pacer = Pacer()
    for start in range(0, len(generations), REQUESTS_PER_LINE):
        if len(piece) > WRITE_BYTES:
            pieces.append(bytes(piece))
            piece.clear()
        group = generations[start : start + REQUESTS_PER_LINE]
        piece += messages.encode(*(generation.request for generation in group))
        if pacer.is_due:
            await pacer.pause()
    return [*pieces, bytes(piece)]
