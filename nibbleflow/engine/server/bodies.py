"""Parses request bodies. A large one is measured first, and parsed beside the event loop."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import orjson
from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute

from nibbleflow.engine.server.limits import MAX_JSON_NON_NUMBERS, MAX_JSON_VALUES
from nibbleflow.engine.server.replies import SHUTTING_DOWN, error_reply

LARGE_BODY_BYTES = 1 << 20
SCAN_BYTES = 1 << 20
MAX_VALUES_AT_ONCE = 4_000_000  # which take the parser about a third of a second
MAX_BYTES_AT_ONCE = 32 << 20  # orjson reserves a dozen times as much
SHARED_INTS = 1 << 18  # as many as the largest vocabularies have
_PARSER = ThreadPoolExecutor(1, "parse")  # one at a time, since a parsed body is many times its size


class BoundedRoute(APIRoute):
    """A route whose body cannot stall the server, or take much more memory than the limits allow."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_bounded(request: Request) -> Response:
            try:
                return await handle(_BoundedRequest(request.scope, request.receive))
            except asyncio.CancelledError:  # the server is ending, and uvicorn would answer with a bare 500
                return error_reply(503, SHUTTING_DOWN)

        return handle_bounded


class _BoundedRequest(Request):
    async def json(self) -> Any:
        body = await self.body()
        if len(body) < LARGE_BODY_BYTES:
            return _parse_at_once(body)
        return await asyncio.get_running_loop().run_in_executor(_PARSER, _parse_large, body)


def _parse_at_once(body: bytes) -> Any:
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError:  # Python's slower parser also takes Infinity and lone surrogates
        return json.loads(body)


def _parse_large(body: bytes) -> Any:
    num_values, num_non_numbers = count_values(body)
    if num_values > MAX_JSON_VALUES or num_non_numbers > MAX_JSON_NON_NUMBERS:
        raise HTTPException(
            413,
            f"A body may hold {MAX_JSON_VALUES:,} JSON values, of which {MAX_JSON_NON_NUMBERS:,} may be "
            "other than numbers. Divide it among several requests.",
        )
    if num_values <= MAX_VALUES_AT_ONCE and len(body) <= MAX_BYTES_AT_ONCE:
        return _parse_at_once(body)
    text = body.decode("utf-8-sig", "surrogatepass")
    shared_int = lru_cache(SHARED_INTS)(int)  # millions of objects would take long to collect and to free
    # The parser would hold the GIL to its end, but each call of a Python function lets the event loop run.
    return json.loads(
        text, parse_int=lambda digits: shared_int(digits), parse_float=lambda digits: float(digits)
    )


def count_values(body: bytes) -> tuple[int, int]:
    """Count a JSON text's values, and those that are not numbers, without building any of them."""
    num_commas = 0
    num_quotes = 0
    num_others = 0
    backslash = b""  # that ended the last chunk, and escapes the first byte of the next
    for start in range(0, len(body), SCAN_BYTES):
        chunk = (backslash + body[start : start + SCAN_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        backslash = b"\\" if chunk.endswith(b"\\") else b""
        parts = chunk.split(b'"')
        outside_strings = b"".join(parts[num_quotes % 2 :: 2])
        num_quotes += len(parts) - 1
        num_commas += outside_strings.count(b",")
        # Each of true, null, false, Infinity and NaN has one of these letters.
        num_others += len(outside_strings) - len(outside_strings.translate(None, b"[{uaI"))
    return num_commas + 1, num_quotes // 2 + num_others
