"""HTTP replies in SGLang's shapes."""

from collections.abc import Iterator
from typing import Any

import orjson
from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask

from nibbleflow.engine.server.pacing import json_pieces, paced_chunks

EVENT_STREAM_TYPE = "text/event-stream"
DONE_EVENT = b"data: [DONE]\n\n"
SHUTTING_DOWN = "The server is shutting down."


def json_reply(content: Any, status: int = 200) -> Response:
    """Return a JSON response, serialized with orjson. An iterator in `content` becomes a list."""
    return Response(orjson.dumps(content, default=list), status, media_type="application/json")


def result_reply(success: bool, message: str, **fields: Any) -> Response:
    """Return the result of a control route, as SGLang does."""
    return json_reply({"success": success, "message": message, **fields}, 200 if success else 400)


def large_json_reply(content: Any, afterwards: BackgroundTask) -> Response:
    """Return a JSON response that is built piece by piece, as its client reads it."""
    chunks = paced_chunks(json_pieces(content))
    return StreamingResponse(chunks, media_type="application/json", background=afterwards)


def encode_event(content: Any) -> bytes:
    """Encode one server-sent event."""
    return b"data: " + orjson.dumps(content, default=list) + b"\n\n"


def large_event_pieces(content: Any) -> Iterator[bytes]:
    """Encode one server-sent event, piece by piece."""
    yield b"data: "
    yield from json_pieces(content)
    yield b"\n\n"


def error_body(status: int, message: str) -> dict[str, Any]:
    """Build an error in both of SGLang's shapes at once, because clients look for either."""
    message = message.encode(errors="replace").decode()
    error_type = "BadRequestError" if status < 500 else "ServerError"
    body = {"object": "error", "message": message, "type": error_type, "param": None, "code": status}
    return body | {"error": {"message": message}}


def error_reply(status: int, message: str) -> Response:
    """Return an error as a JSON response with that status."""
    return json_reply(error_body(status, message), status)


def error_stream(message: str) -> Response:
    """Return an error as a stream of one event, which is how a streaming /generate refuses a bad value."""
    return Response(encode_event(error_body(400, message)) + DONE_EVENT, media_type=EVENT_STREAM_TYPE)
