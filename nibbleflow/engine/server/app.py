"""The HTTP routes, which follow SGLang's."""

import secrets

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException as StarletteHTTPException

from nibbleflow import __version__
from nibbleflow.engine.server.control import control_routes
from nibbleflow.engine.server.link import EngineDownError, Link
from nibbleflow.engine.server.openai import openai_routes
from nibbleflow.engine.server.replies import error_reply, json_reply
from nibbleflow.engine.server.running import Generator
from nibbleflow.engine.server.schema import GenerateBody
from nibbleflow.engine.server.text import Detokenizer
from nibbleflow.errors import UsageError


def build_app(link: Link, detokenizer: Detokenizer, admin_key: str | None, open_control: bool) -> FastAPI:
    app = FastAPI(title="nibbleflow", version=__version__, docs_url=None, redoc_url=None)

    generator = Generator(link, detokenizer)

    async def generate(body: GenerateBody, request: Request) -> Response:
        generations, as_list = await generator.run(body, request)
        replies = [generation.reply() for generation in generations]
        return json_reply(replies if as_list else replies[0])

    async def health() -> Response:
        link.serving()
        return Response()

    async def model_info() -> Response:
        return json_reply(link.serving())

    async def require_admin(request: Request) -> None:
        if admin_key:
            given = request.headers.get("authorization", "").encode("latin-1")
            if not secrets.compare_digest(given, f"Bearer {admin_key}".encode()):
                raise HTTPException(401, "Unauthorized")
        elif not open_control:
            raise HTTPException(
                403, "Off loopback, control routes need a server started with --admin-api-key."
            )

    for method in ("POST", "PUT"):
        app.add_api_route("/generate", generate, methods=[method])
    app.add_api_route("/health", health)
    for route in ("/get_model_info", "/model_info"):
        app.add_api_route(route, model_info)
    app.include_router(openai_routes(generator))
    app.include_router(control_routes(link), dependencies=[Depends(require_admin)])
    _explain_errors(app)
    return app


def _explain_errors(app: FastAPI) -> None:
    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        return error_reply(400, _describe(error))

    @app.exception_handler(UsageError)
    async def refused(_: Request, error: UsageError) -> Response:
        return error_reply(400, str(error))

    @app.exception_handler(EngineDownError)
    async def down(_: Request, error: EngineDownError) -> Response:
        return error_reply(503, str(error))

    @app.exception_handler(StarletteHTTPException)
    async def other(_: Request, error: StarletteHTTPException) -> Response:
        return error_reply(error.status_code, error.detail)


def _describe(error: RequestValidationError) -> str:
    """A field that may be a value or a list fails once as each; the attempt that got further is the news."""
    findings = list(error.errors())
    if any(isinstance(finding.get("input"), bytes) for finding in findings):
        return "The body must be JSON, sent with Content-Type: application/json."
    telling = [f for f in findings if f["type"] not in ("list_type", "model_type", "model_attributes_type")]
    finding = (telling or findings)[0]
    path = [str(part) for part in finding["loc"][1:] if isinstance(part, int) or not _is_type_name(part)]
    problem = "unknown parameter" if finding["type"] == "extra_forbidden" else finding["msg"]
    return f"{'.'.join(path) or 'body'}: {problem.removeprefix('Value error, ')}"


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
