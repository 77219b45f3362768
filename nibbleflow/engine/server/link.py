"""The front process's end of the connection to the worker."""

import asyncio
import time
from collections.abc import Awaitable, Iterable
from itertools import count
from typing import Any

from nibbleflow.checkpoint.chat import ChatConfig
from nibbleflow.engine import messages
from nibbleflow.engine.messages import Abort, Command, CommandReply, Finished, FrontMessage, WorkerMessage
from nibbleflow.engine.server.generation import Generation
from nibbleflow.engine.server.metrics import Metrics
from nibbleflow.engine.server.options import ServerOptions
from nibbleflow.errors import NibbleflowError, UsageError

SILENCE_SECONDS, CPU_SILENCE_SECONDS = 20, 300  # on a CPU, one step of a long prompt can take minutes


class EngineDownError(NibbleflowError):
    """Or too busy; either way, a later try may work."""


class Link(asyncio.Protocol):
    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self.ids = count()
        self.metrics = Metrics()
        self._quiet_since = time.monotonic()
        self.info: dict[str, Any] | None = None
        self.chat = ChatConfig()
        self.ready = asyncio.Event()
        self.broken: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._decoder = messages.MessageDecoder()
        self._generations: dict[int, Generation] = {}
        self._admissions: list[set[str | None]] = []
        self._commands: dict[int, asyncio.Future[CommandReply]] = {}

    def serving(self) -> dict[str, Any]:
        if self.broken.done():
            raise EngineDownError(self.broken.result())
        if self.info is None:
            raise EngineDownError("The engine is still starting.")
        return self.info

    @property
    def is_idle(self) -> bool:
        return not self._generations

    def require_health(self) -> None:
        usual = CPU_SILENCE_SECONDS if self.serving()["execution"]["device"] == "cpu" else SILENCE_SECONDS
        quiet = time.monotonic() - self._quiet_since
        if quiet > (self._options.health_timeout or usual) and not (self.is_idle or self.metrics.load.paused):
            raise EngineDownError(f"The engine has work, and has been silent for {quiet:.0f} s.")

    def require_room(self, wanted: int) -> None:
        queued = self._options.max_queued_requests
        if wanted > (room := self.serving()["max_running_requests"] + queued):
            raise UsageError(f"One request may ask for at most {room:,} generations, which fill the queue.")
        if len(self._generations) + wanted > room:
            raise EngineDownError(f"The queue is full: it holds {queued:,} requests (--max-queued-requests).")

    def send(self, orders: Iterable[FrontMessage]) -> None:
        if not self.broken.done():
            self._transport.write(messages.encode(*orders))

    def submit(self, generations: list[Generation]) -> None:
        self.require_room(len(generations))
        if self.is_idle:
            self._quiet_since = time.monotonic()
        self.send(generation.params for generation in generations)
        self._generations.update((generation.params.id, generation) for generation in generations)

    def abort(self, generations: Iterable[Generation]) -> None:
        if ids := [
            generation.params.id for generation in generations if generation.params.id in self._generations
        ]:
            self.send([Abort(ids)])

    def abort_named(self, rid: str | None) -> None:
        """None is every request."""
        for missed in self._admissions:
            missed.add(rid)
        self.abort(generation for generation in self._generations.values() if rid in (None, generation.rid))

    async def admit(self, intake: Awaitable[tuple[list[Generation], bool]]) -> tuple[list[Generation], bool]:
        """Submits what `intake` gives, and applies the aborts that came while it was tokenizing."""
        missed: set[str | None] = set()
        self._admissions.append(missed)
        try:
            generations, as_list = await intake
        finally:
            self._admissions = [other for other in self._admissions if other is not missed]
        self.submit(generations)
        self.abort(generation for generation in generations if missed & {None, generation.rid})
        return generations, as_list

    async def command(self, name: str, **arguments: Any) -> CommandReply:
        self.serving()
        order = Command(next(self.ids), name, arguments)
        self.send([order])
        reply = self._commands[order.id] = asyncio.get_running_loop().create_future()
        return await reply

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.WriteTransport = transport  # type: ignore[assignment]

    def connection_lost(self, error: Exception | None) -> None:
        self.fail("The engine's worker process died. The system may have ended it for lack of memory.")

    def data_received(self, data: bytes) -> None:
        self._quiet_since = time.monotonic()
        for report in self._decoder.feed(data):
            self._receive(report)

    def fail(self, cause: str) -> None:
        if self.broken.done():
            return
        self.broken.set_result(cause)
        for generation in self._generations.values():
            generation.end(EngineDownError(cause))
        for future in self._commands.values():
            if not future.done():
                future.set_exception(EngineDownError(cause))
        self._generations.clear()
        self._commands.clear()

    def _receive(self, report: WorkerMessage) -> None:
        if self.broken.done():
            return
        generations = self._generations
        match report:
            case messages.Tokens(ids, tokens):
                stepped = [generations[i] for i in ids]
                self.metrics.count_step(stepped)
                self.abort([one for one, token in zip(stepped, tokens, strict=True) if one.add_token(token)])
            case messages.Started():
                generations[report.id].begin(report.cached_tokens, report.weight_version)
            case messages.LoadReport():
                self.metrics.load = report
            case messages.Logprobs():
                for row, request in enumerate(report.ids):
                    if request in generations:  # a step runs ahead, and may score a request that has ended
                        generations[request].add_scores(report, row)
            case Finished():
                generations[report.id].end(report)
                self.metrics.count_end(generations.pop(report.id))
            case messages.Restarted():
                if not generations[report.id].restart():
                    self.send([Abort([report.id])])
            case CommandReply():
                if not (waiting := self._commands.pop(report.id)).done():  # its client may have left
                    waiting.set_result(report)
            case messages.Serving():
                name = self._options.served_model_name or report.info["model_path"]
                self.info = report.info | {"served_model_name": name}
                self.chat = ChatConfig(**report.chat)
                self.metrics.model_name = (
                    self.metrics.model_name or name
                )  # a new label would start new series
                self.ready.set()
            case messages.Broken():
                self.fail(report.message)
