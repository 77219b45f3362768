"""Runs an HTTP request's generations, and aborts them if its client disconnects."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask
from starlette.types import Receive, Scope, Send

from nibbleflow.engine.server.chat_renderer import ChatRenderer
from nibbleflow.engine.server.generation import Generation
from nibbleflow.engine.server.input_processor import InputProcessor
from nibbleflow.engine.server.pacing import Pacer, paced_chunks
from nibbleflow.engine.server.replies import (
    DONE_EVENT,
    EVENT_STREAM_TYPE,
    encode_event,
    error_body,
    json_reply,
    large_event_pieces,
    large_json_reply,
)
from nibbleflow.engine.server.schema import GenerateBody
from nibbleflow.engine.server.worker_client import EngineDownError, WorkerClient

MakeEvents = Callable[[int, Generation], Iterable[Any]]  # takes a generation with new output, and its index
MakeFinalEvents = Callable[[], Iterable[Any]]  # is called once every generation has ended
LARGE_REPLY_VALUES = 1 << 16  # tokens and log-probabilities; more are encoded piece by piece


class GenerationService:
    """What /generate and the OpenAI routes share: admitting a request, then awaiting or streaming it."""

    def __init__(
        self, worker: WorkerClient, input_processor: InputProcessor, chat_renderer: ChatRenderer
    ) -> None:
        self.worker = worker
        self.input_processor = input_processor
        self.chat_renderer = chat_renderer

    async def admit(
        self, body: GenerateBody, add_special_tokens: bool = True
    ) -> tuple[list[Generation], bool]:
        """Start a request's generations. Return them, and whether /generate answers with a list."""
        worker = self.worker
        worker.require_capacity(1)  # a full server should not tokenize
        info = worker.require_serving()
        return await worker.admit(self.input_processor.process(body, info, worker.ids, add_special_tokens))

    async def wait_until_done(self, generations: list[Generation], request: Request) -> None:
        """Wait for the generations to end, and raise an HTTP 500 if any of them failed."""
        with _abort_on_disconnect(self.worker, generations, request.receive):
            await asyncio.gather(*(generation.done for generation in generations))
        for generation in generations:
            if generation.failure:
                raise HTTPException(500, generation.failure)

    def reply(self, generations: list[Generation], content: Any) -> Response:
        """Return the response whose content describes these finished generations."""
        if not _is_large(generations):
            return json_reply(content)
        return large_json_reply(content, BackgroundTask(_free, generations))

    def stream(
        self,
        generations: list[Generation],
        make_events: MakeEvents,
        make_final_events: MakeFinalEvents = lambda: (),
    ) -> Response:
        """Return a response that streams the generations as server-sent events."""
        content = _stream_events(generations, make_events, make_final_events)
        return _EventStream(self.worker, generations, content)


async def client_leaves(receive: Receive) -> None:
    """Wait until the client disconnects. Its request's body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


def _is_large(generations: list[Generation]) -> bool:
    num_values = sum(
        len(generation.request.prompt) + len(generation.tokens) + generation.num_logprob_entries
        for generation in generations
    )
    return num_values > LARGE_REPLY_VALUES


async def _free(generations: list[Generation]) -> None:
    """Empty the list a slice at a time, since freeing millions of objects at once takes over a second."""
    pacer = Pacer()
    while generations:
        if not generations[-1].discard_some_logprobs():
            generations.pop()
        if pacer.is_due:
            await pacer.pause()


@contextmanager
def _abort_on_disconnect(
    worker: WorkerClient, generations: list[Generation], receive: Receive
) -> Iterator[None]:
    """Abort the generations that still run when the client disconnects, or when the block ends."""

    async def watch_client() -> None:
        await client_leaves(receive)
        worker.abort(generations)

    watcher = asyncio.create_task(watch_client())
    try:
        yield
    finally:
        watcher.cancel()
        worker.abort(generations)


class _EventStream(StreamingResponse):
    """A streaming response that, unlike Starlette's, notices a client that leaves while it is queued."""

    def __init__(
        self, worker: WorkerClient, generations: list[Generation], content: AsyncIterator[bytes]
    ) -> None:
        super().__init__(content, headers={"Cache-Control": "no-cache"}, media_type=EVENT_STREAM_TYPE)
        self._worker = worker
        self._generations = generations

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with _abort_on_disconnect(self._worker, self._generations, receive):
            await self.stream_response(send)
        if _is_large(self._generations):
            await _free(self._generations)


async def _stream_events(
    generations: list[Generation], make_events: MakeEvents, make_final_events: MakeFinalEvents
) -> AsyncIterator[bytes]:
    """Yield encoded events until every generation has ended.

    Tokens that come while a client is still reading join one event, so nothing piles up for a slow client.
    """
    updated = set(range(len(generations)))
    wakeup = asyncio.Event()
    num_unfinished = len(generations)

    def mark_updated(index: int) -> None:
        updated.add(index)
        wakeup.set()

    def encode_updates(indices: list[int]) -> Iterator[bytes]:
        nonlocal num_unfinished
        for index in indices:
            generation = generations[index]
            if not generation.has_chunk:
                continue
            num_unfinished -= generation.done.done()
            for event in make_events(index, generation):
                if generation.num_logprob_entries > LARGE_REPLY_VALUES:
                    yield from large_event_pieces(event)
                else:
                    yield encode_event(event)

    for index, generation in enumerate(generations):
        generation.on_update = partial(mark_updated, index)
    try:
        while num_unfinished:
            if not updated:
                wakeup.clear()
                await wakeup.wait()
            indices = sorted(updated)
            updated.clear()
            async for chunk in paced_chunks(encode_updates(indices)):
                yield chunk
        final_events = list(make_final_events())
    except EngineDownError as error:
        final_events = [error_body(503, str(error))]
    except HTTPException as error:
        final_events = [error_body(error.status_code, error.detail)]
    yield b"".join(map(encode_event, final_events)) + DONE_EVENT
