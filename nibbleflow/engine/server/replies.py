"""HTTP replies in SGLang's shapes."""

from typing import Any

import orjson
from fastapi import Response


def json_reply(content: Any, status: int = 200) -> Response:
    return Response(orjson.dumps(content), status, media_type="application/json")


def error_reply(status: int, message: str) -> Response:
    """SGLang has two shapes of error, and clients look for either; this is both."""
    message = message.encode(errors="replace").decode()
    kind = "BadRequestError" if status < 500 else "ServerError"
    body = {"object": "error", "message": message, "type": kind, "param": None, "code": status}
    return json_reply(body | {"error": {"message": message}}, status)
