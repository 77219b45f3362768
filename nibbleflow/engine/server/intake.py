"""Checks a /generate body against the running model and turns it into generations."""

import asyncio
import random
import secrets
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from nibbleflow.engine.messages import GenerateRequest
from nibbleflow.engine.server.generation import Generation, Presentation
from nibbleflow.engine.server.options import ServerOptions
from nibbleflow.engine.server.schema import GREEDY_BELOW, MAX_GENERATIONS, GenerateBody, SamplingParams
from nibbleflow.engine.server.text import Detokenizer
from nibbleflow.errors import UsageError

T = TypeVar("T")
MAX_CHARACTERS_PER_TOKEN = 64  # beyond this a text cannot fit, and is refused without tokenizing it
MAX_PROMPT_TOKENS = 16_000_000
DETERMINISTIC_SEED = 42  # for a request that has none, as in SGLang
SEED_STRIDE = 0xD1B54A32D192ED03


class Intake:
    def __init__(self, detokenizer: Detokenizer, options: ServerOptions) -> None:
        self.detokenizer = detokenizer
        self._seeds = random.Random(options.random_seed)
        self._before_temperature = options.return_original_logprob

    async def take(
        self, body: GenerateBody, info: Mapping[str, Any], ids: Iterator[int], add_special_tokens: bool
    ) -> tuple[list[Generation], bool]:
        """The generations, and whether the reply is a list. Raises UsageError before anything has begun."""
        prompts, is_batch = await _prompts(body, info["context_length"], self.detokenizer, add_special_tokens)
        original = (
            self._before_temperature if body.return_original_logprob is None else body.return_original_logprob
        )
        generations = []
        for prompt, sampling, rid, logprobs, start, top, picked_ids in _by_prompt(body, prompts):
            _check_tokens(prompt, sampling, picked_ids, info["vocab_size"])
            if start > len(prompt):
                raise UsageError(f"logprob_start_len is {start}, but the prompt has {len(prompt)} tokens.")
            if (seed := sampling.sampling_seed) is None:
                seed = (
                    DETERMINISTIC_SEED
                    if info["enable_deterministic_inference"]
                    else self._seeds.getrandbits(64)
                )
            for sample in range(sampling.n):
                params = GenerateRequest(
                    id=next(ids),
                    prompt=prompt,
                    max_new_tokens=_room(prompt, sampling, info["context_length"]),
                    min_new_tokens=sampling.min_new_tokens,
                    temperature=sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0.0,
                    top_k=sampling.top_k,
                    top_p=sampling.top_p,
                    min_p=sampling.min_p,
                    penalties=(
                        sampling.frequency_penalty,
                        sampling.presence_penalty,
                        sampling.repetition_penalty,
                    ),
                    biased_token_ids=list(sampling.logit_bias),
                    biases=list(sampling.logit_bias.values()),
                    seed=(seed + sample * SEED_STRIDE) % 2**64,
                    stop_token_ids=sampling.stop_token_ids,
                    ignore_eos=sampling.ignore_eos,
                    logprobs=logprobs,
                    logprob_start=start,
                    top_logprobs=min(top, info["vocab_size"]),
                    picked_token_ids=picked_ids or [],
                    before_temperature=original,
                )
                shown = Presentation(rid or secrets.token_hex(16), sampling, body.return_text_in_logprobs)
                generations.append(Generation(params, shown, self.detokenizer))
        return generations, is_batch or len(generations) > 1


def _by_prompt(body: GenerateBody, prompts: list[list[int]]) -> Iterator[Any]:
    """Each prompt with its own value of every field that may be one value or a list."""

    def each(name: str, value: T | list[T]) -> list[T]:
        if not isinstance(value, list):
            return [value] * len(prompts)
        if len(value) != len(prompts):
            raise UsageError(f"{name} has {len(value)} entries for {len(prompts)} prompts.")
        return value

    picked: Any = body.token_ids_logprob or []
    is_shared = all(isinstance(entry, int) for entry in picked)
    samplings: list[SamplingParams] = each("sampling_params", body.sampling_params)
    if sum(sampling.n for sampling in samplings) > MAX_GENERATIONS:
        raise UsageError(f"One request may ask for at most {MAX_GENERATIONS} generations.")
    if sum(len(p) * sampling.n for p, sampling in zip(prompts, samplings, strict=True)) > MAX_PROMPT_TOKENS:
        raise UsageError(f"One request's prompts, times n, may have at most {MAX_PROMPT_TOKENS:,} tokens.")
    return zip(
        prompts,
        samplings,
        each("rid", body.rid or ""),
        each("return_logprob", body.return_logprob),
        each("logprob_start_len", body.logprob_start_len),
        each("top_logprobs_num", body.top_logprobs_num),
        each("token_ids_logprob", [picked] * len(prompts) if is_shared else picked),
        strict=True,
    )


def _check_tokens(
    prompt: list[int], sampling: SamplingParams, picked: list[int] | None, vocabulary: int
) -> None:
    named = {
        "input_ids": prompt,
        "stop_token_ids": sampling.stop_token_ids,
        "logit_bias": list(sampling.logit_bias),
        "token_ids_logprob": picked,
    }
    for name, tokens in named.items():
        if tokens and not 0 <= min(tokens) <= max(tokens) < vocabulary:
            raise UsageError(f"{name} has a token outside the vocabulary of {vocabulary}.")


async def _prompts(
    body: GenerateBody, context: int, detokenizer: Detokenizer, add_special_tokens: bool
) -> tuple[list[list[int]], bool]:
    given: Any = body.input_ids if body.text is None else body.text
    if (body.text is None) == (body.input_ids is None):
        raise UsageError("Give either text or input_ids.")
    if not given:
        raise UsageError("The prompt is empty.")
    is_batch = isinstance(given, list) and not isinstance(given[0], int)
    prompts = given if is_batch else [given]
    if body.text is None:
        return prompts, is_batch
    if (longest := max(map(len, prompts))) > context * MAX_CHARACTERS_PER_TOKEN:
        raise UsageError(f"A prompt of {longest} characters is longer than the context of {context} tokens.")
    try:
        encoded = await asyncio.to_thread(
            detokenizer.tokenizer.encode_batch_fast, prompts, add_special_tokens=add_special_tokens
        )
    except (TypeError, UnicodeError):
        raise UsageError("text is not valid Unicode.") from None
    return [encoding.ids for encoding in encoded], is_batch


def _room(prompt: list[int], sampling: SamplingParams, context: int) -> int:
    if not prompt:
        raise UsageError("A prompt is empty.")
    wanted = max(context - len(prompt), 0) if sampling.max_new_tokens is None else sampling.max_new_tokens
    if len(prompt) + wanted > context:
        raise UsageError(
            f"The prompt's {len(prompt)} tokens and max_new_tokens of {wanted} "
            f"exceed the context length of {context}."
        )
    if sampling.min_new_tokens > wanted:
        raise UsageError(f"min_new_tokens is {sampling.min_new_tokens}, but max_new_tokens is {wanted}.")
    return wanted
