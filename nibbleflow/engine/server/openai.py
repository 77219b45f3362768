"""The OpenAI routes, as translations to and from /generate."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import ValidationError

from nibbleflow.engine.server.bodies import BoundedRoute
from nibbleflow.engine.server.generation import Generation
from nibbleflow.engine.server.generation_service import GenerationService
from nibbleflow.engine.server.openai_schema import ChatBody, CompletionBody, OpenAIBody
from nibbleflow.engine.server.replies import json_reply
from nibbleflow.engine.server.schema import GenerateBody, SamplingParams
from nibbleflow.errors import UsageError, summarize_validation_error

Json = dict[str, Any]
# Builds a choice's content from a generation, its /generate reply, and whether that is its first reply.
MakeContent = Callable[[Generation, Json, bool], Json]
DEFAULT_COMPLETION_TOKENS = 16


class ResponseType(NamedTuple):
    """How a route's responses identify themselves, in their `id` and `object` fields."""

    id_prefix: str
    object_name: str
    chunk_object_name: str


COMPLETION = ResponseType("cmpl", "text_completion", "text_completion")
CHAT = ResponseType("chatcmpl", "chat.completion", "chat.completion.chunk")


def openai_routes(service: GenerationService) -> APIRouter:
    """Build the routes under /v1: models, completions and chat completions."""
    router = APIRouter(prefix="/v1", route_class=BoundedRoute)
    worker = service.worker

    def model_card() -> Json:
        info = worker.require_serving()
        return {
            "id": info["served_model_name"],
            "object": "model",
            "created": 0,
            "owned_by": "nibbleflow",
            "root": info["model_path"],
            "max_model_len": info["context_length"],
        }

    @router.get("/models")
    async def models() -> Response:
        return json_reply({"object": "list", "data": [model_card()]})

    @router.get("/models/{name:path}")
    async def model(name: str) -> Response:
        card = model_card()
        if name != card["id"]:
            raise HTTPException(404, f"This server has one model, {card['id']}.")
        return json_reply(card)

    @router.post("/completions")
    async def completions(body: CompletionBody, request: Request) -> Response:
        is_text = isinstance(body.prompt, str) or all(isinstance(entry, str) for entry in body.prompt)
        generate_body = _to_generate_body(
            body,
            {"max_new_tokens": DEFAULT_COMPLETION_TOKENS},
            text=body.prompt if is_text else None,
            input_ids=None if is_text else body.prompt,
            return_logprob=body.logprobs is not None,
            logprob_start_len=0 if body.echo and body.logprobs is not None else -1,
            top_logprobs_num=body.logprobs or 0,
        )
        text_offsets = Counter[Generation]()
        detokenizer = service.input_processor.detokenizer
        skip_special = body.sampling.skip_special_tokens
        skipped_ids = detokenizer.special_token_ids if skip_special else set()

        def make_content(generation: Generation, reply: Json, is_first: bool) -> Json:
            echoed_ids = generation.request.prompt if body.echo and is_first else []
            logprobs = None
            if body.logprobs is not None:
                logprobs, next_offset = _completion_logprobs(reply, text_offsets[generation], skipped_ids)
                text_offsets[generation] = next_offset
            text = detokenizer.tokenizer.decode(echoed_ids, skip_special) + reply["text"]
            return {"text": text, "logprobs": logprobs}

        generations, _ = await service.admit(generate_body)
        return await respond(COMPLETION, body, request, generations, make_content)

    @router.post("/chat/completions")
    async def chat_completions(body: ChatBody, request: Request) -> Response:
        worker.require_capacity(1)
        variables = body.model_dump(include={"reasoning_effort"}, exclude_none=True)
        variables |= body.chat_template_kwargs
        messages = [dict(message) for message in body.messages]
        sampling_defaults = {"max_new_tokens": None, **worker.chat.sampling}
        prompt = await service.chat_renderer.render(
            worker.chat, messages, variables, body.continue_final_message, len(await request.body())
        )
        generate_body = _to_generate_body(
            body,
            sampling_defaults,
            text=prompt,
            return_logprob=body.logprobs,
            top_logprobs_num=body.top_logprobs,
        )

        def make_content(_: Generation, reply: Json, is_first: bool) -> Json:
            message = {"role": "assistant"} if is_first else {}
            message["content"] = reply["text"]
            logprobs = _chat_logprobs(reply) if body.logprobs else None
            message_field = "delta" if body.stream else "message"
            return {message_field: message, "logprobs": logprobs}

        generations, _ = await service.admit(generate_body, add_special_tokens=False)  # the template has them
        return await respond(CHAT, body, request, generations, make_content)

    async def respond(
        response_type: ResponseType,
        body: OpenAIBody,
        request: Request,
        generations: list[Generation],
        make_content: MakeContent,
    ) -> Response:
        """Stream the generations, or wait for them and return one response."""
        common_fields = {
            "id": f"{response_type.id_prefix}-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "object": response_type.chunk_object_name if body.stream else response_type.object_name,
            "model": model_card()["id"],
        }
        started_indices = set[int]()

        def make_choice(index: int, reply: Json) -> Json:
            content = make_content(generations[index], reply, index not in started_indices)
            started_indices.add(index)
            return {"index": index, **content, **_finish_fields(reply["meta_info"])}

        def make_response(
            choices: Iterable[Json], covered: list[Generation], with_usage: bool | None = True
        ) -> Json:
            versions = ",".join(dict.fromkeys(generation.weight_version for generation in covered))
            usage = _usage(covered) if with_usage else None
            return common_fields | {
                "choices": choices,
                "usage": usage,
                "metadata": {"weight_version": versions},
            }

        def make_events(index: int, generation: Generation) -> list[Json]:
            if generation.failure:
                raise HTTPException(500, generation.failure)
            choice = make_choice(index, generation.next_chunk(incremental=True))
            return [make_response([choice], [generation], body.stream_options.continuous_usage_stats)]

        def make_final_events() -> list[Json]:
            return [make_response([], generations)] if body.stream_options.include_usage else []

        if body.stream:
            return service.stream(generations, make_events, make_final_events)
        await service.wait_until_done(generations, request)
        choices = (make_choice(index, generation.reply()) for index, generation in enumerate(generations))
        return service.reply(generations, make_response(choices, generations))

    return router


def _to_generate_body(body: OpenAIBody, sampling_defaults: dict[str, Any], **fields: Any) -> GenerateBody:
    """Build the equivalent /generate body, without validating the fields a second time."""
    return GenerateBody.model_construct(
        sampling_params=_with_defaults(body.sampling, sampling_defaults),
        rid=body.rid,
        stream=body.stream,
        return_text_in_logprobs=True,
        return_original_logprob=body.return_original_logprob,
        **fields,
    )


def _with_defaults(sampling: SamplingParams, defaults: dict[str, Any]) -> SamplingParams:
    """Fill in the sampling parameters that the client did not set."""
    try:
        return SamplingParams(**defaults | sampling.model_dump(exclude_unset=True))
    except ValidationError as error:
        raise UsageError(
            f"Set this yourself; the model's generation_config.json has {summarize_validation_error(error)}."
        ) from None


def _finish_fields(meta: Json) -> Json:
    reason = meta["finish_reason"] or {}
    return {"finish_reason": reason.get("type"), "matched_stop": reason.get("matched")}


def _usage(generations: list[Generation]) -> Json:
    """Count the tokens used. The samples of one prompt share its list of tokens, which is counted once."""
    prompt_lengths = {
        id(generation.request.prompt): len(generation.request.prompt) for generation in generations
    }
    prompt_tokens = sum(prompt_lengths.values())
    completion_tokens = sum(len(generation.tokens) for generation in generations)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def _completion_logprobs(reply: Json, text_offset: int, skipped_ids: set[int]) -> tuple[Json, int]:
    """Return a completion's `logprobs` field, and the text offset of the token that comes next."""
    meta = reply["meta_info"]
    token_logprobs = meta["input_token_logprobs"] + meta["output_token_logprobs"]
    top_logprobs = meta.get("input_top_logprobs", []) + meta.get("output_top_logprobs", [])
    text_offsets = []
    for _, token, text in token_logprobs:
        text_offsets.append(text_offset)
        if token not in skipped_ids:
            text_offset += len(text)
    logprobs = {
        "tokens": [text for _, _, text in token_logprobs],
        "token_logprobs": [logprob for logprob, _, _ in token_logprobs],
        "top_logprobs": (_logprobs_by_text(top) if top else top for top in top_logprobs),
        "text_offset": text_offsets,
    }
    return logprobs, text_offset


def _logprobs_by_text(top: Iterable[Any]) -> dict[str, float]:
    """Key log-probabilities by token text. Parts of characters share one text, and the likeliest keeps it."""
    logprobs: dict[str, float] = {}
    for logprob, _, text in top:
        logprobs.setdefault(text, logprob)
    return logprobs


def _chat_logprobs(reply: Json) -> Json:
    """Return a chat completion's `logprobs` field. Its entries are large, and are made as they are sent."""

    def make_entry(logprob: float, _: int, text: str) -> Json:
        return {"token": text, "logprob": logprob, "bytes": list(text.encode())}

    def make_position(sampled: Any, top: Iterable[Any]) -> Json:
        return make_entry(*sampled) | {"top_logprobs": [make_entry(*alternative) for alternative in top]}

    token_logprobs = reply["meta_info"]["output_token_logprobs"]
    top_logprobs = reply["meta_info"].get("output_top_logprobs") or [[]] * len(token_logprobs)
    return {"content": map(make_position, token_logprobs, top_logprobs)}
