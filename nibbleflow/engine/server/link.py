"""The front process's end of the connection to the worker."""

import asyncio
from collections.abc import Awaitable, Iterable
from itertools import count
from typing import Any

from nibbleflow.checkpoint.chat import Chat
from nibbleflow.engine import messages
from nibbleflow.engine.messages import Abort, Command, Finished, Order, Reply, Report
from nibbleflow.engine.server.generation import Generation
from nibbleflow.errors import NibbleflowError


class EngineDownError(NibbleflowError):
    pass


class Link(asyncio.Protocol):
    def __init__(self) -> None:
        self.ids = count()
        self.info: dict[str, Any] | None = None
        self.chat = Chat()
        self.ready = asyncio.Event()
        self.broken: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._decoder = messages.Decoder()
        self._generations: dict[int, Generation] = {}
        self._admissions: list[set[str | None]] = []
        self._commands: dict[int, asyncio.Future[Reply]] = {}

    def serving(self) -> dict[str, Any]:
        if self.broken.done():
            raise EngineDownError(self.broken.result())
        if self.info is None:
            raise EngineDownError("The engine is still starting.")
        return self.info

    def send(self, orders: Iterable[Order]) -> None:
        if not self.broken.done():
            self._transport.write(b"".join(map(messages.encode, orders)))

    def submit(self, generations: list[Generation]) -> None:
        self.serving()
        self.send(generation.order for generation in generations)
        self._generations.update((generation.order.id, generation) for generation in generations)

    def abort(self, generations: Iterable[Generation]) -> None:
        if ids := [
            generation.order.id for generation in generations if generation.order.id in self._generations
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

    async def command(self, name: str, **arguments: Any) -> Reply:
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
        for report in self._decoder.feed(data):
            self._receive(report)

    def fail(self, cause: str) -> None:
        if self.broken.done():
            return
        self.broken.set_result(cause)
        waiting: list[asyncio.Future[Any]] = [*self._commands.values()]
        for future in waiting + [generation.done for generation in self._generations.values()]:
            if not future.done():
                future.set_exception(EngineDownError(cause))
        self._generations.clear()
        self._commands.clear()

    def _receive(self, report: Report) -> None:
        if self.broken.done():
            return
        generations = self._generations
        match report:
            case messages.Tokens(ids, tokens):
                if stopped := [
                    i for i, token in zip(ids, tokens, strict=True) if generations[i].add_token(token)
                ]:
                    self.send([Abort(stopped)])
            case messages.Scores():
                for row, request in enumerate(report.ids):
                    if request in generations:  # a step runs ahead, and may score a request that has ended
                        generations[request].add_scores(report, row)
            case Finished():
                _resolve(generations.pop(report.id).done, report)
            case messages.Restarted():
                generations[report.id].restart(report.old_weight_version)
            case Reply():
                _resolve(self._commands.pop(report.id), report)
            case messages.Serving():
                self.info, self.chat = report.info, Chat(**report.chat)
                self.ready.set()
            case messages.Broken():
                self.fail(report.message)


def _resolve(future: asyncio.Future[Any], result: Any) -> None:
    if not future.done():  # its client may have left
        future.set_result(result)
