"""The route that gives the token ids of a text or a chat, as SGLang's and vLLM's do."""

from typing import Any, Self

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, model_validator

from nibbleflow.engine.server.bodies import BoundedRoute
from nibbleflow.engine.server.generation_service import GenerationService
from nibbleflow.engine.server.openai_schema import Message
from nibbleflow.engine.server.replies import json_reply
from nibbleflow.engine.server.schema import BoundedList


class TokenizeBody(BaseModel):
    """The body of /tokenize."""

    prompt: str | None = None
    add_special_tokens: bool = True  # to a prompt; a chat has its template's
    messages: BoundedList[Message] | None = Field(None, min_length=1)
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False

    @model_validator(mode="after")
    def _require_one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        return self


def tokenize_routes(service: GenerationService) -> APIRouter:
    """Build /tokenize, under both of SGLang's paths."""
    router = APIRouter(route_class=BoundedRoute)
    worker = service.worker

    @router.post("/tokenize")
    @router.post("/v1/tokenize")
    async def tokenize(body: TokenizeBody, request: Request) -> Response:
        worker.require_capacity(1)
        context_length = worker.require_serving()["context_length"]
        text = body.prompt or ""
        if body.messages:
            text = await service.chat_renderer.render(
                worker.chat,
                [dict(message) for message in body.messages],
                body.chat_template_kwargs or {},
                body.continue_final_message,
                len(await request.body()),
            )
        add_special_tokens = body.add_special_tokens and not body.messages
        (tokens,) = await service.input_processor.encoder.encode([text], context_length, add_special_tokens)
        return json_reply({"tokens": tokens, "count": len(tokens), "max_model_len": context_length})

    return router
