"""HTTP replies in SGLang's shapes."""

from typing import Any

import orjson
from fastapi import Response

EVENTS = "text/event-stream"
END_OF_EVENTS = b"data: [DONE]\n\n"


def json_reply(content: Any, status: int = 200) -> Response:
    return Response(orjson.dumps(content), status, media_type="application/json")


def event(content: Any) -> bytes:
    return b"data: " + orjson.dumps(content) + b"\n\n"


def error_body(status: int, message: str) -> dict[str, Any]:
    """SGLang has two shapes of error, and clients look for either; this is both."""
    message = message.encode(errors="replace").decode()
    kind = "BadRequestError" if status < 500 else "ServerError"
    body = {"object": "error", "message": message, "type": kind, "param": None, "code": status}
    return body | {"error": {"message": message}}


def error_reply(status: int, message: str) -> Response:
    return json_reply(error_body(status, message), status)


def error_stream(message: str) -> Response:
    """How /generate refuses a bad value when it was asked to stream."""
    return Response(event(error_body(400, message)) + END_OF_EVENTS, media_type=EVENTS)
