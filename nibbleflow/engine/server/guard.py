"""Checks a request's API key and size before its body is parsed."""

import asyncio
import math
import secrets
from collections.abc import Collection

from fastapi import HTTPException, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nibbleflow.engine.server.options import ServerOptions
from nibbleflow.engine.server.replies import error_body, error_reply, json_reply

OPEN_ROUTES = ("/health", "/health_generate", "/ready", "/metrics")
STREAM_ROUTE = "/update_weights_from_stream"  # its body is a whole model, and is never held at once
BODY_STALL_SECONDS = 60


class GuardMiddleware:
    """ASGI middleware that refuses a request without the right API key, or with too large or slow a body."""

    def __init__(
        self, app: ASGIApp, options: ServerOptions, control_paths: Collection[str], on_loopback: bool
    ) -> None:
        self._app = app
        self._options = options
        self._control_paths = control_paths
        self._on_loopback = on_loopback
        self._too_large_message = (
            f"The body is larger than {options.max_body_bytes:,} bytes (--max-body-bytes)."
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        bytes_left = math.inf if scope["path"] == STREAM_ROUTE else self._options.max_body_bytes
        has_more_body = True
        refusal = self._check_key(scope["path"].rstrip("/"), headers.get(b"authorization", b""))
        if refusal:
            return await refusal(scope, receive, send)
        if int(headers.get(b"content-length", 0)) > bytes_left:
            return await error_reply(413, self._too_large_message)(scope, receive, send)

        async def receive_within_limit() -> Message:
            nonlocal bytes_left, has_more_body
            if not has_more_body:
                return await receive()
            try:
                async with asyncio.timeout(BODY_STALL_SECONDS):
                    message = await receive()
            except TimeoutError:
                cause = f"No more of the body came for {BODY_STALL_SECONDS} s."
                raise HTTPException(408, cause, {"Connection": "close"}) from None
            has_more_body = message.get("more_body", False)
            bytes_left -= len(message.get("body", b""))
            if bytes_left < 0:
                raise HTTPException(413, self._too_large_message)
            return message

        return await self._app(scope, receive_within_limit, send)

    def _check_key(self, route: str, authorization: bytes) -> Response | None:
        """Return the refusal to send, or None if the request may pass.

        The admin key opens every route, so that one client can both reload and generate.
        """
        user_key = self._options.api_key
        admin_key = self._options.admin_api_key
        if route in self._control_paths:
            if not (admin_key or self._on_loopback):
                return error_reply(
                    403, "Off loopback, control routes need a server started with --admin-api-key."
                )
            keys = [admin_key or user_key]
        elif user_key and route not in OPEN_ROUTES:
            keys = [user_key, admin_key]
        else:
            keys = []
        accepted_keys = [key.encode(errors="surrogateescape") for key in keys if key]
        if not accepted_keys:
            return None
        scheme, _, sent_key = authorization.partition(b" ")
        is_bearer = scheme.lower() == b"bearer"
        if is_bearer and any(secrets.compare_digest(sent_key, key) for key in accepted_keys):
            return None
        return json_reply(error_body(401, "Unauthorized") | {"error": "Unauthorized"}, 401)
