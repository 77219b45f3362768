"""The HTTP routes, which follow SGLang's."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException as StarletteHTTPException
from starlette.types import ASGIApp

from nibbleflow.engine.server.control import control_routes
from nibbleflow.engine.server.generation import Generation
from nibbleflow.engine.server.guard import Guard
from nibbleflow.engine.server.information import information_routes
from nibbleflow.engine.server.link import EngineDownError
from nibbleflow.engine.server.openai import openai_routes
from nibbleflow.engine.server.options import ServerOptions
from nibbleflow.engine.server.replies import error_reply, error_stream, json_reply
from nibbleflow.engine.server.running import Generator
from nibbleflow.engine.server.schema import GenerateBody
from nibbleflow.errors import UsageError
from nibbleflow.version import __version__


def build_app(
    generator: Generator, options: ServerOptions, arguments: Mapping[str, Any], on_loopback: bool
) -> ASGIApp:
    app = FastAPI(title="nibbleflow", version=__version__, docs_url=None, redoc_url=None)

    @app.put("/generate")
    @app.post("/generate")
    async def generate(body: GenerateBody, request: Request) -> Response:
        try:
            generations, as_list = await generator.admit(body)
        except UsageError as error:
            return error_stream(str(error)) if body.stream else error_reply(400, str(error))

        def events(index: int, generation: Generation) -> list[Any]:
            return [
                generation.news(options.incremental_streaming_output) | ({"index": index} if as_list else {})
            ]

        if body.stream:
            return generator.stream(generations, events)
        await generator.finish(generations, request)
        replies = [generation.reply() for generation in generations]
        return json_reply(replies if as_list else replies[0])

    control = control_routes(generator.link)
    for router in (information_routes(generator, arguments), openai_routes(generator), *control):
        app.include_router(router)
    _explain_errors(app)
    guarded = {route.path for router in control for route in router.routes if isinstance(route, APIRoute)}
    return Guard(app, options, guarded, on_loopback)


def _explain_errors(app: FastAPI) -> None:
    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        message, is_wrong_type = _describe(error)
        streams = (
            request.scope["path"] == "/generate" and isinstance(error.body, dict) and error.body.get("stream")
        )
        return error_stream(message) if streams is True and not is_wrong_type else error_reply(400, message)

    @app.exception_handler(UsageError)
    async def refused(_: Request, error: UsageError) -> Response:
        return error_reply(400, str(error))

    @app.exception_handler(EngineDownError)
    async def down(_: Request, error: EngineDownError) -> Response:
        return error_reply(503, str(error))

    @app.exception_handler(StarletteHTTPException)
    async def other(_: Request, error: StarletteHTTPException) -> Response:
        return error_reply(error.status_code, error.detail)


def _describe(error: RequestValidationError) -> tuple[str, bool]:
    """A field that may be a value or a list fails once as each; the attempt that got further is the news."""
    findings = list(error.errors())
    if any(isinstance(finding.get("input"), bytes) for finding in findings):
        return "The body must be JSON, sent with Content-Type: application/json.", True
    telling = [f for f in findings if f["type"] not in ("list_type", "model_type", "model_attributes_type")]
    finding = max(telling or findings, key=lambda f: (len(f["loc"]), not f["type"].endswith("_type")))
    path = [str(part) for part in finding["loc"][1:] if isinstance(part, int) or not _is_type_name(part)]
    message = f"{'.'.join(path) or 'body'}: {finding['msg'].removeprefix('Value error, ')}"
    return message, finding["type"].endswith(("_type", "_parsing", "_from_float"))


def _is_type_name(part: str) -> bool:
    return "[" in part or part in (
        "str",
        "int",
        "bool",
        "constrained-int",
        "constrained-str",
        "SamplingParams",
        "sampling",  # where the OpenAI routes gather those
    )
