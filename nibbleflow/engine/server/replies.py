"""HTTP replies in SGLang's shapes."""

from typing import Any

import orjson
from fastapi import Response

EVENT_STREAM_TYPE = "text/event-stream"
DONE_EVENT = b"data: [DONE]\n\n"


def json_reply(content: Any, status: int = 200) -> Response:
    """Return a JSON response, serialized with orjson."""
    return Response(orjson.dumps(content), status, media_type="application/json")


def encode_event(content: Any) -> bytes:
    """Encode one server-sent event."""
    return b"data: " + orjson.dumps(content) + b"\n\n"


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
