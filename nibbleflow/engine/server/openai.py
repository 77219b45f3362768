"""The OpenAI routes, as translations to and from /generate."""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response

from nibbleflow.engine.server.generation import Generation
from nibbleflow.engine.server.openai_schema import ChatBody, CompletionBody
from nibbleflow.engine.server.replies import json_reply
from nibbleflow.engine.server.running import Generator
from nibbleflow.engine.server.schema import GenerateBody, SamplingParams
from nibbleflow.engine.server.template import render_chat

Reply = dict[str, Any]
DEFAULT_COMPLETION_TOKENS = 16


def openai_routes(generator: Generator) -> APIRouter:
    router, link = APIRouter(prefix="/v1"), generator.link

    @router.get("/models")
    async def models() -> Response:
        info = link.serving()
        model = {"id": info["model_path"], "object": "model", "created": 0, "owned_by": "nibbleflow"}
        model |= {"root": info["model_path"], "max_model_len": info["context_length"]}
        return json_reply({"object": "list", "data": [model]})

    @router.post("/completions")
    async def completions(body: CompletionBody, request: Request) -> Response:
        is_text = isinstance(body.prompt, str) or all(isinstance(entry, str) for entry in body.prompt)
        order = GenerateBody.model_construct(
            **{"text" if is_text else "input_ids": body.prompt},  # type: ignore[arg-type]
            sampling_params=_with_defaults(body.sampling, {"max_new_tokens": DEFAULT_COMPLETION_TOKENS}),
            rid=body.rid,
            return_logprob=body.logprobs is not None,
            logprob_start_len=0 if body.echo and body.logprobs is not None else -1,
            top_logprobs_num=body.logprobs or 0,
            return_text_in_logprobs=True,
        )

        def choice(generation: Generation, reply: Reply) -> Reply:
            prompt = generator.detokenizer.tokenizer.decode(generation.order.prompt) if body.echo else ""
            scored = body.logprobs is not None
            return {"text": prompt + reply["text"], "logprobs": _text_logprobs(reply) if scored else None}

        return answer("cmpl", "text_completion", (await generator.run(order, request))[0], choice)

    @router.post("/chat/completions")
    async def chat_completions(body: ChatBody, request: Request) -> Response:
        link.serving()
        messages = [message.model_dump() for message in body.messages]
        order = GenerateBody.model_construct(
            text=await asyncio.to_thread(
                render_chat, link.chat, messages, body.chat_template_kwargs, body.continue_final_message
            ),
            sampling_params=_with_defaults(body.sampling, {"max_new_tokens": None, **link.chat.sampling}),
            rid=body.rid,
            return_logprob=body.logprobs,
            top_logprobs_num=body.top_logprobs,
            return_text_in_logprobs=True,
        )

        def choice(_: Generation, reply: Reply) -> Reply:
            message = {"role": "assistant", "content": reply["text"]}
            return {"message": message, "logprobs": _chat_logprobs(reply) if body.logprobs else None}

        generations, _ = await generator.run(order, request, add_special_tokens=False)  # the template has
        return answer("chatcmpl", "chat.completion", generations, choice)

    def answer(
        prefix: str, kind: str, generations: list[Generation], choice: Callable[[Generation, Reply], Reply]
    ) -> Response:
        replies = [generation.reply() for generation in generations]
        metas = [reply["meta_info"] for reply in replies]
        choices = [
            {"index": index, **choice(generation, reply), **_ending(reply["meta_info"])}
            for index, (generation, reply) in enumerate(zip(generations, replies, strict=True))
        ]
        heading = {"id": f"{prefix}-{secrets.token_hex(16)}", "object": kind, "created": int(time.time())}
        versions = ",".join(dict.fromkeys(meta["weight_version"] for meta in metas))
        rest = {
            "choices": choices,
            "usage": _usage(generations, metas),
            "metadata": {"weight_version": versions},
        }
        return json_reply(heading | {"model": link.serving()["model_path"]} | rest)

    return router


def _with_defaults(given: SamplingParams, defaults: dict[str, Any]) -> SamplingParams:
    return SamplingParams(**defaults | given.model_dump(exclude_unset=True))


def _ending(meta: Reply) -> Reply:
    reason = meta["finish_reason"] or {}
    return {"finish_reason": reason.get("type"), "matched_stop": reason.get("matched")}


def _usage(generations: list[Generation], metas: list[Reply]) -> Reply:
    """The samples of one prompt share its list of tokens, and count it once."""
    asked = sum(
        {id(generation.order.prompt): len(generation.order.prompt) for generation in generations}.values()
    )
    said = sum(meta["completion_tokens"] for meta in metas)
    return {"prompt_tokens": asked, "completion_tokens": said, "total_tokens": asked + said}


def _text_logprobs(reply: Reply) -> Reply:
    meta, offsets = reply["meta_info"], [0]
    tokens = meta["input_token_logprobs"] + meta["output_token_logprobs"]
    tops = meta.get("input_top_logprobs", []) + meta.get("output_top_logprobs", [])
    for *_, text in tokens:
        offsets.append(offsets[-1] + len(text))
    return {
        "tokens": [text for *_, text in tokens],
        "token_logprobs": [logprob for logprob, *_ in tokens],
        "top_logprobs": [top and _by_text(top) for top in tops],
        "text_offset": offsets[:-1],
    }


def _by_text(top: list[Any]) -> dict[str, float]:
    """Pieces of characters share one spelling; the likeliest of them keeps it."""
    found: dict[str, float] = {}
    for logprob, _, text in top:
        found.setdefault(text, logprob)
    return found


def _chat_logprobs(reply: Reply) -> Reply:
    def entry(logprob: float, _: int, text: str) -> Reply:
        return {"token": text, "logprob": logprob, "bytes": list(text.encode())}

    tokens = reply["meta_info"]["output_token_logprobs"]
    tops = reply["meta_info"].get("output_top_logprobs") or [[]] * len(tokens)
    pairs = zip(tokens, tops, strict=True)
    return {"content": [entry(*token) | {"top_logprobs": [entry(*t) for t in top]} for token, top in pairs]}
