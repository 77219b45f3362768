"""Cuts long work on the event loop into slices, so that other requests and /health go on."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from itertools import islice
from typing import Any

import orjson

SLICE_SECONDS = 0.02
REST_SECONDS = 0.002
CHUNK_BYTES = 1 << 20
ITEMS_PER_PIECE = 64


class Pacer:
    """A clock for one piece of work, which says when others should have a turn."""

    def __init__(self) -> None:
        self._slice_end = time.monotonic() + SLICE_SECONDS

    @property
    def is_due(self) -> bool:
        return time.monotonic() > self._slice_end

    @property
    def rest_seconds(self) -> float:
        """How long to pause. After an overlong slice, another request gets all of the turns that it needs."""
        return REST_SECONDS if time.monotonic() > self._slice_end + SLICE_SECONDS else 0

    async def pause(self) -> None:
        """Let the event loop do whatever else is ready, and begin the next slice."""
        await asyncio.sleep(self.rest_seconds)
        self._slice_end = time.monotonic() + SLICE_SECONDS


async def paced_chunks(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    """Join pieces into chunks, and pause between them. All pieces that precede an error are yielded."""
    pacer = Pacer()
    chunk = bytearray()
    try:
        for piece in pieces:
            chunk += piece
            if len(chunk) > CHUNK_BYTES or pacer.is_due:
                yield bytes(chunk)
                chunk.clear()
                await pacer.pause()
    except Exception:
        yield bytes(chunk)
        raise
    if chunk:
        yield bytes(chunk)


def json_pieces(value: Any) -> Iterator[bytes]:
    """Encode JSON in small pieces. An iterator becomes a list, whose items are made only when needed."""
    if isinstance(value, dict):
        yield b"{"
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"") + orjson.dumps(key) + b":"
            yield from json_pieces(item)
        yield b"}"
    elif isinstance(value, list | Iterator):
        yield b"["
        yield from _item_pieces(iter(value))
        yield b"]"
    else:
        yield orjson.dumps(value)


def _item_pieces(items: Iterator[Any]) -> Iterator[bytes]:
    """Encode a list's items. Replies with log-probabilities are taken apart, and their rows go in groups."""
    for index, item in enumerate(items):
        if index:
            yield b","
        is_reply = isinstance(item, dict) and ("meta_info" in item or "finish_reason" in item)
        if not is_reply:
            yield orjson.dumps([item, *islice(items, ITEMS_PER_PIECE - 1)])[1:-1]
        elif item.get("logprobs") or "output_token_logprobs" in item.get("meta_info", ()):
            yield from json_pieces(item)
        else:
            yield orjson.dumps(item)
