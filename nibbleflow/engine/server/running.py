"""Sees a request's generations through the engine, for as long as its client stays."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from nibbleflow.engine.server.generation import NOT_FINITE, Generation
from nibbleflow.engine.server.intake import Intake
from nibbleflow.engine.server.link import EngineDownError, Link
from nibbleflow.engine.server.replies import END_OF_EVENTS, EVENTS, error_body, event
from nibbleflow.engine.server.schema import GenerateBody

Events = Callable[[int, Generation], Iterable[Any]]  # for news of the generation with that index


class Generator:
    def __init__(self, link: Link, intake: Intake) -> None:
        self.link = link
        self.intake = intake

    async def admit(
        self, body: GenerateBody, add_special_tokens: bool = True
    ) -> tuple[list[Generation], bool]:
        """The generations, now under way, and whether /generate answers them as a list."""
        link = self.link
        link.require_room(1)  # a full server should not tokenize
        return await link.admit(self.intake.take(body, link.serving(), link.ids, add_special_tokens))

    async def finish(self, generations: list[Generation], request: Request) -> None:
        with _attended(self.link, generations, request.receive):
            await asyncio.gather(*(generation.done for generation in generations))
        if any(generation.failed for generation in generations):
            raise HTTPException(500, NOT_FINITE)

    def stream(
        self, generations: list[Generation], events: Events, closing: Callable[[], Iterable[Any]] = tuple
    ) -> Response:
        return _EventStream(self.link, generations, _news(generations, events, closing))


@contextmanager
def _attended(link: Link, generations: list[Generation], receive: Receive) -> Iterator[None]:
    async def abort_on_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        link.abort(generations)

    watcher = asyncio.create_task(abort_on_disconnect())
    try:
        yield
    finally:
        watcher.cancel()
        link.abort(generations)


class _EventStream(StreamingResponse):
    """Starlette's own would miss a client that leaves while its request is still queued."""

    def __init__(self, link: Link, generations: list[Generation], content: AsyncIterator[bytes]) -> None:
        super().__init__(content, headers={"Cache-Control": "no-cache"}, media_type=EVENTS)
        self._attended = partial(_attended, link, generations)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._attended(receive):
            await self.stream_response(send)


async def _news(
    generations: list[Generation], events: Events, closing: Callable[[], Iterable[Any]]
) -> AsyncIterator[bytes]:
    """Tokens that come while a client is still reading join one event, so nothing piles up for a slow one."""
    changed = set(range(len(generations)))
    wake = asyncio.Event()
    unfinished = len(generations)

    def note(index: int) -> None:
        changed.add(index)
        wake.set()

    for index, generation in enumerate(generations):
        generation.on_news = partial(note, index)
    try:
        while unfinished:
            if not changed:
                wake.clear()
                await wake.wait()
            fresh = [(index, generations[index]) for index in sorted(changed) if generations[index].has_news]
            changed.clear()
            unfinished -= sum(generation.done.done() for _, generation in fresh)
            if fresh:
                yield b"".join([event(content) for pair in fresh for content in events(*pair)])
        last = list(closing())
    except EngineDownError as error:
        last = [error_body(503, str(error))]
    except HTTPException as error:
        last = [error_body(error.status_code, error.detail)]
    yield b"".join(map(event, last)) + END_OF_EVENTS
