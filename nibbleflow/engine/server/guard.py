"""Turns a request away for its key or its size, before its body is parsed."""

import secrets
from collections.abc import Collection

from fastapi import HTTPException, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nibbleflow.engine.server.options import ServerOptions
from nibbleflow.engine.server.replies import error_body, error_reply, json_reply

OPEN_ROUTES = ("/health", "/health_generate", "/ready", "/metrics")


class Guard:
    def __init__(
        self, app: ASGIApp, options: ServerOptions, control_routes: Collection[str], on_loopback: bool
    ) -> None:
        self._app = app
        self._options = options
        self._control_routes = control_routes
        self._on_loopback = on_loopback
        self._too_large = f"The body is larger than {options.max_body_bytes:,} bytes (--max-body-bytes)."

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        left = self._options.max_body_bytes
        if refusal := self._refuse_key(scope["path"].rstrip("/"), headers.get(b"authorization", b"")):
            return await refusal(scope, receive, send)
        if int(headers.get(b"content-length", 0)) > left:
            return await error_reply(413, self._too_large)(scope, receive, send)

        async def receive_within_limit() -> Message:
            nonlocal left
            message = await receive()
            if (left := left - len(message.get("body", b""))) < 0:
                raise HTTPException(413, self._too_large)
            return message

        return await self._app(scope, receive_within_limit, send)

    def _refuse_key(self, route: str, authorization: bytes) -> Response | None:
        """The admin key opens everything, so that one client can both reload and generate."""
        user = self._options.api_key
        admin = self._options.admin_api_key
        if route in self._control_routes:
            if not (admin or self._on_loopback):
                return error_reply(
                    403, "Off loopback, control routes need a server started with --admin-api-key."
                )
            keys = [admin or user]
        else:
            keys = [user, admin] if user and route not in OPEN_ROUTES else []
        accepted = [key.encode(errors="surrogateescape") for key in keys if key]
        scheme, _, given = authorization.partition(b" ")
        if not accepted or (
            scheme.lower() == b"bearer" and any(secrets.compare_digest(given, k) for k in accepted)
        ):
            return None
        return json_reply(error_body(401, "Unauthorized") | {"error": "Unauthorized"}, 401)
