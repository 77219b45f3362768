"""The front process's end of the connection to the worker."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from typing import Any

from nibbleflow.engine import messages
from nibbleflow.engine.messages import Abort, Command, Finished, Order, Reply, Report
from nibbleflow.engine.server.generation import Generation
from nibbleflow.errors import NibbleflowError
from nibbleflow.settings import child_environment

SOCKET_BUFFER_BYTES = 4 << 20


class EngineDownError(NibbleflowError):
    pass


class WorkerProcess:
    def __init__(self) -> None:
        self.connection, theirs = socket.socketpair()
        with theirs:
            for end in (self.connection, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER_BYTES)
            # -P: a stray module in the working folder must not shadow a library.
            command = [sys.executable, "-P", "-m", "nibbleflow.engine.worker", str(theirs.fileno())]
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=2,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=child_environment(),
            )

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self.connection.close()


class Link(asyncio.Protocol):
    def __init__(self) -> None:
        self.ids = count()
        self.info: dict[str, Any] | None = None
        self.ready = asyncio.Event()
        self.broken: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._decoder = messages.Decoder()
        self._generations: dict[int, Generation] = {}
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

    def named(self, rid: str) -> list[Generation]:
        return [generation for generation in self._generations.values() if generation.rid == rid]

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
                self.info = report.info
                self.ready.set()
            case messages.Broken():
                self.fail(report.message)


def _resolve(future: asyncio.Future[Any], result: Any) -> None:
    if not future.done():  # its client may have left
        future.set_result(result)
