"""The OpenAI routes, as translations to and from /generate."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import ValidationError

from nibbleflow.engine.server.generation import NOT_FINITE, Generation
from nibbleflow.engine.server.openai_schema import Body, ChatBody, CompletionBody
from nibbleflow.engine.server.replies import json_reply
from nibbleflow.engine.server.running import Generator
from nibbleflow.engine.server.schema import GenerateBody, SamplingParams
from nibbleflow.engine.server.template import render_chat
from nibbleflow.errors import UsageError, summarize

Json = dict[str, Any]
DEFAULT_COMPLETION_TOKENS = 16


class Kind(NamedTuple):
    id_prefix: str
    whole: str
    chunk: str


COMPLETION = Kind("cmpl", "text_completion", "text_completion")
CHAT = Kind("chatcmpl", "chat.completion", "chat.completion.chunk")


def openai_routes(generator: Generator) -> APIRouter:
    router = APIRouter(prefix="/v1")
    link = generator.link

    def model_card() -> Json:
        info = link.serving()
        card = {"id": info["served_model_name"], "object": "model", "created": 0, "owned_by": "nibbleflow"}
        return card | {"root": info["model_path"], "max_model_len": info["context_length"]}

    @router.get("/models")
    async def models() -> Response:
        return json_reply({"object": "list", "data": [model_card()]})

    @router.get("/models/{name:path}")
    async def model(name: str) -> Response:
        if name != (card := model_card())["id"]:
            raise HTTPException(404, f"This server has one model, {card['id']}.")
        return json_reply(card)

    @router.post("/completions")
    async def completions(body: CompletionBody, request: Request) -> Response:
        is_text = isinstance(body.prompt, str) or all(isinstance(entry, str) for entry in body.prompt)
        params = _as_generate(
            body,
            {"max_new_tokens": DEFAULT_COMPLETION_TOKENS},
            **{"text" if is_text else "input_ids": body.prompt},
            return_logprob=body.logprobs is not None,
            logprob_start_len=0 if body.echo and body.logprobs is not None else -1,
            top_logprobs_num=body.logprobs or 0,
        )
        offsets = Counter[Generation]()
        detokenizer = generator.intake.detokenizer
        skip = body.sampling.skip_special_tokens
        unseen = detokenizer.special if skip else set()

        def choice(generation: Generation, reply: Json, is_first: bool) -> Json:
            echoed = generation.params.prompt if body.echo and is_first else []
            logprobs = None
            if body.logprobs is not None:
                logprobs, offsets[generation] = _text_logprobs(reply, offsets[generation], unseen)
            return {"text": detokenizer.tokenizer.decode(echoed, skip) + reply["text"], "logprobs": logprobs}

        return await answer(COMPLETION, body, request, (await generator.admit(params))[0], choice)

    @router.post("/chat/completions")
    async def chat_completions(body: ChatBody, request: Request) -> Response:
        link.serving()
        variables = (
            body.model_dump(include={"reasoning_effort"}, exclude_none=True) | body.chat_template_kwargs
        )
        turns = (list(map(dict, body.messages)), variables, body.continue_final_message)
        params = _as_generate(
            body,
            {"max_new_tokens": None, **link.chat.sampling},
            text=await asyncio.to_thread(render_chat, link.chat, *turns),
            return_logprob=body.logprobs,
            top_logprobs_num=body.top_logprobs,
        )

        def choice(_: Generation, reply: Json, is_first: bool) -> Json:
            message = ({"role": "assistant"} if is_first else {}) | {"content": reply["text"]}
            logprobs = _chat_logprobs(reply) if body.logprobs else None
            return {"delta" if body.stream else "message": message, "logprobs": logprobs}

        generations, _ = await generator.admit(params, add_special_tokens=False)  # the template has them
        return await answer(CHAT, body, request, generations, choice)

    async def answer(
        kind: Kind,
        body: Body,
        request: Request,
        generations: list[Generation],
        choice: Callable[[Generation, Json, bool], Json],
    ) -> Response:
        heading = {"id": f"{kind.id_prefix}-{secrets.token_hex(16)}", "created": int(time.time())}
        heading |= {"object": kind.chunk if body.stream else kind.whole, "model": model_card()["id"]}
        begun = set[int]()
        wanted = body.stream_options

        def entry(index: int, reply: Json) -> Json:
            content = choice(generations[index], reply, index not in begun)
            begun.add(index)
            return {"index": index, **content, **_ending(reply["meta_info"])}

        def document(choices: list[Json], about: list[Generation], with_usage: bool | None = True) -> Json:
            versions = ",".join(dict.fromkeys(generation.weight_version for generation in about))
            usage = _usage(about) if with_usage else None
            return heading | {"choices": choices, "usage": usage, "metadata": {"weight_version": versions}}

        def events(index: int, generation: Generation) -> list[Json]:
            if generation.failed:
                raise HTTPException(500, NOT_FINITE)
            return [
                document([entry(index, generation.news(True))], [generation], wanted.continuous_usage_stats)
            ]

        if body.stream:
            return generator.stream(
                generations, events, lambda: [document([], generations)] if wanted.include_usage else []
            )
        await generator.finish(generations, request)
        return json_reply(document([entry(i, one.reply()) for i, one in enumerate(generations)], generations))

    return router


def _as_generate(body: Body, defaults: dict[str, Any], **fields: Any) -> GenerateBody:
    return GenerateBody.model_construct(
        sampling_params=_with_defaults(body.sampling, defaults),
        rid=body.rid,
        return_text_in_logprobs=True,
        return_original_logprob=body.return_original_logprob,
        **fields,
    )


def _with_defaults(given: SamplingParams, defaults: dict[str, Any]) -> SamplingParams:
    try:
        return SamplingParams(**defaults | given.model_dump(exclude_unset=True))
    except ValidationError as error:
        raise UsageError(
            f"Set this yourself; the model's generation_config.json has {summarize(error)}."
        ) from None


def _ending(meta: Json) -> Json:
    reason = meta["finish_reason"] or {}
    return {"finish_reason": reason.get("type"), "matched_stop": reason.get("matched")}


def _usage(generations: list[Generation]) -> Json:
    """The samples of one prompt share its list of tokens, and count it once."""
    asked = sum(
        {id(generation.params.prompt): len(generation.params.prompt) for generation in generations}.values()
    )
    said = sum(len(generation.tokens) for generation in generations)
    return {"prompt_tokens": asked, "completion_tokens": said, "total_tokens": asked + said}


def _text_logprobs(reply: Json, offset: int, unseen: set[int]) -> tuple[Json, int]:
    """And the offset of the next token."""
    meta = reply["meta_info"]
    offsets = [offset]
    tokens = meta["input_token_logprobs"] + meta["output_token_logprobs"]
    tops = meta.get("input_top_logprobs", []) + meta.get("output_top_logprobs", [])
    for _, token, text in tokens:
        offsets.append(offsets[-1] + len(text) * (token not in unseen))
    return {
        "tokens": [text for *_, text in tokens],
        "token_logprobs": [logprob for logprob, *_ in tokens],
        "top_logprobs": [top and _by_text(top) for top in tops],
        "text_offset": offsets[:-1],
    }, offsets[-1]


def _by_text(top: list[Any]) -> dict[str, float]:
    """Pieces of characters share one spelling; the likeliest of them keeps it."""
    found: dict[str, float] = {}
    for logprob, _, text in top:
        found.setdefault(text, logprob)
    return found


def _chat_logprobs(reply: Json) -> Json:
    def entry(logprob: float, _: int, text: str) -> Json:
        return {"token": text, "logprob": logprob, "bytes": list(text.encode())}

    tokens = reply["meta_info"]["output_token_logprobs"]
    tops = reply["meta_info"].get("output_top_logprobs") or [[]] * len(tokens)
    pairs = zip(tokens, tops, strict=True)
    return {"content": [entry(*token) | {"top_logprobs": [entry(*t) for t in top]} for token, top in pairs]}
