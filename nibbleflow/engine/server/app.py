"""Builds the HTTP application, whose routes follow SGLang's."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException as StarletteHTTPException
from starlette.types import ASGIApp

from nibbleflow.engine.server.bodies import BoundedRoute
from nibbleflow.engine.server.control import control_routes
from nibbleflow.engine.server.generation import Generation
from nibbleflow.engine.server.generation_service import GenerationService
from nibbleflow.engine.server.guard import GuardMiddleware
from nibbleflow.engine.server.information import information_routes
from nibbleflow.engine.server.openai import openai_routes
from nibbleflow.engine.server.options import ServerOptions
from nibbleflow.engine.server.replies import error_reply, error_stream, result_reply
from nibbleflow.engine.server.schema import GenerateBody
from nibbleflow.engine.server.tokenization import tokenize_routes
from nibbleflow.engine.server.training.broadcasts import Broadcasts
from nibbleflow.engine.server.training.routes import training_routes
from nibbleflow.engine.server.training.update import UpdateError
from nibbleflow.engine.server.training.updates import Updates
from nibbleflow.engine.server.worker_client import EngineDownError
from nibbleflow.errors import UsageError
from nibbleflow.version import __version__

# Pydantic's errors for a value that is not the list or the object that one member of a union expects.
WRONG_CONTAINER_ERRORS = ("list_type", "model_type", "model_attributes_type")
# Parts of an error's location that name a type, and not a field that the client sent.
TYPE_NAMES = (
    "str",
    "int",
    "bool",
    "constrained-int",
    "constrained-str",
    "SamplingParams",
    "sampling",  # where the OpenAI routes gather the sampling parameters
)


def build_app(
    service: GenerationService, options: ServerOptions, launch_args: Mapping[str, Any], on_loopback: bool
) -> ASGIApp:
    """Build the application with all of its routes, behind the checks of API key and body size."""
    app = FastAPI(title="nibbleflow", version=__version__, docs_url=None, redoc_url=None)
    app.router.route_class = BoundedRoute

    @app.put("/generate")
    @app.post("/generate")
    async def generate(body: GenerateBody, request: Request) -> Response:
        try:
            generations, as_list = await service.admit(body)
        except UsageError as error:
            return error_stream(str(error)) if body.stream else error_reply(400, str(error))

        def make_events(index: int, generation: Generation) -> list[Any]:
            chunk = generation.next_chunk(options.incremental_streaming_output)
            if as_list:
                chunk["index"] = index
            return [chunk]

        if body.stream:
            return service.stream(generations, make_events)
        await service.wait_until_done(generations, request)
        replies = (generation.reply() for generation in generations)
        return service.reply(generations, replies if as_list else next(replies))

    updates = Updates(service.worker, options.weight_update_timeout)
    broadcasts = Broadcasts(updates)
    control_routers = [
        *control_routes(service.worker, broadcasts),
        *training_routes(updates, broadcasts, launch_args["enable_memory_saver"]),
    ]
    routers = [information_routes(service, launch_args), openai_routes(service), tokenize_routes(service)]
    for router in (*routers, *control_routers):
        app.include_router(router)
    _add_error_handlers(app)
    control_paths = {
        route.path for router in control_routers for route in router.routes if isinstance(route, APIRoute)
    }
    return GuardMiddleware(app, options, control_paths, on_loopback)


def _add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RequestValidationError)
    async def on_invalid_body(request: Request, error: RequestValidationError) -> Response:
        message, is_wrong_type = _describe_validation_error(error)
        is_streaming = (
            request.scope["path"] == "/generate"
            and isinstance(error.body, dict)
            and error.body.get("stream") is True
        )
        if is_streaming and not is_wrong_type:
            return error_stream(message)
        return error_reply(400, message)

    @app.exception_handler(UsageError)
    async def on_usage_error(_: Request, error: UsageError) -> Response:
        return error_reply(400, str(error))

    @app.exception_handler(UpdateError)
    async def on_refused_update(_: Request, error: UpdateError) -> Response:
        return result_reply(False, str(error))

    @app.exception_handler(EngineDownError)
    async def on_engine_down(_: Request, error: EngineDownError) -> Response:
        return error_reply(503, str(error))

    @app.exception_handler(StarletteHTTPException)
    async def on_http_error(_: Request, error: StarletteHTTPException) -> Response:
        reply = error_reply(error.status_code, error.detail)
        reply.headers.update(error.headers or {})
        return reply


def _describe_validation_error(error: RequestValidationError) -> tuple[str, bool]:
    """Return a message for the client, and whether the cause is a value of the wrong type.

    A field that may be a value or a list fails once as each. The attempt that got further is reported.
    """
    failures = list(error.errors())
    if any(isinstance(failure.get("input"), bytes) for failure in failures):
        return "The body must be JSON, sent with Content-Type: application/json.", True
    specific = [failure for failure in failures if failure["type"] not in WRONG_CONTAINER_ERRORS]
    deepest = max(
        specific or failures,
        key=lambda failure: (len(failure["loc"]), not failure["type"].endswith("_type")),
    )
    path = [str(part) for part in deepest["loc"][1:] if isinstance(part, int) or not _is_type_name(part)]
    message = f"{'.'.join(path) or 'body'}: {deepest['msg'].removeprefix('Value error, ')}"
    return message, deepest["type"].endswith(("_type", "_parsing", "_from_float"))


def _is_type_name(part: str) -> bool:
    return "[" in part or part in TYPE_NAMES
