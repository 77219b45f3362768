"""Checks a /generate body against the running model and turns it into generations."""

import math
import random
import secrets
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from nibbleflow.engine.messages import GenerateRequest
from nibbleflow.engine.server.detokenizer import Detokenizer
from nibbleflow.engine.server.generation import Generation, OutputOptions
from nibbleflow.engine.server.limits import (
    MAX_GENERATIONS,
    MAX_LOGPROB_ENTRIES,
    MAX_OUTPUT_TOKENS,
    MAX_PROMPT_TOKENS,
    MAX_ROUTED_ENTRIES,
    MAX_STOP_BYTES,
)
from nibbleflow.engine.server.options import ServerOptions
from nibbleflow.engine.server.pacing import Pacer
from nibbleflow.engine.server.prompt_encoder import TOO_MANY_TOKENS, PromptEncoder
from nibbleflow.engine.server.schema import GREEDY_BELOW, GenerateBody, SamplingParams
from nibbleflow.errors import UsageError

T = TypeVar("T")
DETERMINISTIC_SEED = 42  # for a request that has none, as in SGLang
SEED_STRIDE = 0xD1B54A32D192ED03  # between the seeds of one prompt's n samples


class InputProcessor:
    """The step that tokenizes, validates and seeds requests before they go to the worker."""

    def __init__(self, detokenizer: Detokenizer, options: ServerOptions) -> None:
        self.detokenizer = detokenizer
        self.encoder = PromptEncoder(detokenizer.tokenizer)
        self._seed_rng = random.Random(options.random_seed)
        self._return_original_logprob = options.return_original_logprob

    async def process(
        self, body: GenerateBody, info: Mapping[str, Any], ids: Iterator[int], add_special_tokens: bool
    ) -> tuple[list[Generation], bool]:
        """Return a request's generations, and whether its reply is a list.

        None of them has been submitted, so a UsageError leaves nothing running.
        """
        prompts, is_batch = await _tokenize(body, info["context_length"], self.encoder, add_special_tokens)
        before_temperature = body.return_original_logprob
        if before_temperature is None:
            before_temperature = self._return_original_logprob
        generations = []
        routed_row_entries = _routed_row_entries(body, info)
        totals = _Totals(routed_row_entries)
        pacer = Pacer()
        for prompt, sampling, rid, logprobs, logprob_start, num_top, picked_ids in _per_prompt(body, prompts):
            max_new_tokens = _max_new_tokens(prompt, sampling, info["context_length"])
            _check_token_ids(prompt, sampling, picked_ids, info["vocab_size"])
            if logprob_start > len(prompt):
                raise UsageError(
                    f"logprob_start_len is {logprob_start}, but the prompt has {len(prompt)} tokens."
                )
            seed = self._choose_seed(sampling, info)
            biased_token_ids = list(sampling.logit_bias)
            biases = list(sampling.logit_bias.values())
            for sample in range(sampling.n):
                request = GenerateRequest(
                    id=next(ids),
                    prompt=prompt,
                    max_new_tokens=max_new_tokens,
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
                    biased_token_ids=biased_token_ids,
                    biases=biases,
                    seed=(seed + sample * SEED_STRIDE) % 2**64,
                    stop_token_ids=sampling.stop_token_ids,
                    ignore_eos=sampling.ignore_eos,
                    logprobs=logprobs,
                    logprob_start=logprob_start,
                    top_logprobs=min(num_top, info["vocab_size"]),
                    picked_token_ids=picked_ids if logprobs and picked_ids else [],
                    before_temperature=before_temperature,
                    streams=body.stream,
                    routed_experts_start=_routed_experts_start(body, prompt),
                )
                totals.add(request, sampling)
                options = OutputOptions(
                    rid or secrets.token_hex(16), sampling, body.return_text_in_logprobs, routed_row_entries
                )
                generations.append(Generation(request, options, self.detokenizer))
                if pacer.is_due:
                    await pacer.pause()
        return generations, is_batch or len(generations) > 1

    def _choose_seed(self, sampling: SamplingParams, info: Mapping[str, Any]) -> int:
        if sampling.sampling_seed is not None:
            return sampling.sampling_seed
        if info["enable_deterministic_inference"]:
            return DETERMINISTIC_SEED
        return self._seed_rng.getrandbits(64)


class _Totals:
    """What one request's generations may come to hold, all together."""

    def __init__(self, routed_row_entries: int) -> None:
        self._routed_row_entries = routed_row_entries
        self._routed_entries = 0
        self._output_tokens = 0
        self._logprob_entries = 0
        self._stop_bytes = 0

    def add(self, request: GenerateRequest, sampling: SamplingParams) -> None:
        """Count a generation, and raise UsageError if a limit is then exceeded."""
        self._output_tokens += request.max_new_tokens
        if self._output_tokens > MAX_OUTPUT_TOKENS:
            raise UsageError(
                f"One request may ask for at most {MAX_OUTPUT_TOKENS:,} new tokens. Lower max_new_tokens "
                "or n, or divide the prompts among several requests."
            )
        if request.logprobs:
            num_positions = request.max_new_tokens
            if request.logprob_start >= 0:
                num_positions += len(request.prompt) - request.logprob_start
            self._logprob_entries += num_positions * (
                1 + request.top_logprobs + len(request.picked_token_ids)
            )
        if self._logprob_entries > MAX_LOGPROB_ENTRIES:
            raise UsageError(
                f"One request may ask for at most {MAX_LOGPROB_ENTRIES:,} log-probability entries: at each "
                "position of each generation, one for its token and one for each top or picked token. "
                "Lower max_new_tokens, n or the number of top log-probabilities."
            )
        if request.routed_experts_start is not None:
            num_rows = len(request.prompt) + request.max_new_tokens - request.routed_experts_start
            self._routed_entries += num_rows * self._routed_row_entries
        if self._routed_entries > MAX_ROUTED_ENTRIES:
            raise UsageError(
                f"One request may ask for the routed experts of at most "
                f"{MAX_ROUTED_ENTRIES // self._routed_row_entries:,} tokens. Lower max_new_tokens or n, "
                "or raise routed_experts_start_len."
            )
        if sampling.stop:
            self._stop_bytes += max(len(stop.encode()) for stop in sampling.stop)
        if self._stop_bytes > MAX_STOP_BYTES:
            raise UsageError(
                f"The longest stop string, times the generations, may have at most {MAX_STOP_BYTES:,} bytes."
            )


def _routed_row_entries(body: GenerateBody, info: Mapping[str, Any]) -> int:
    """Return how many experts are to be reported for each token."""
    if not body.return_routed_experts:
        return 0
    if "routed_experts_shape" not in info:
        raise UsageError("return_routed_experts needs an engine with --enable-return-routed-experts.")
    return math.prod(info["routed_experts_shape"])


def _routed_experts_start(body: GenerateBody, prompt: list[int]) -> int | None:
    start = body.routed_experts_start_len
    if not body.return_routed_experts:
        return None
    if start > len(prompt):
        raise UsageError(f"routed_experts_start_len is {start}, but the prompt has {len(prompt)} tokens.")
    return len(prompt) - 1 if start == -1 else start


def _per_prompt(body: GenerateBody, prompts: list[list[int]]) -> Iterator[Any]:
    """Pair each prompt with its own value of every field that may be one value or a list."""

    def broadcast(name: str, value: T | list[T]) -> list[T]:
        if not isinstance(value, list):
            return [value] * len(prompts)
        if len(value) != len(prompts):
            raise UsageError(f"{name} has {len(value)} entries for {len(prompts)} prompts.")
        return value

    picked_ids: Any = body.token_ids_logprob or []
    if all(isinstance(entry, int) for entry in picked_ids):  # one list of ids for all prompts
        picked_ids = [picked_ids] * len(prompts)
    samplings: list[SamplingParams] = broadcast("sampling_params", body.sampling_params)
    if sum(sampling.n for sampling in samplings) > MAX_GENERATIONS:
        raise UsageError(f"One request may ask for at most {MAX_GENERATIONS} generations.")
    num_tokens = sum(len(prompt) * sampling.n for prompt, sampling in zip(prompts, samplings, strict=True))
    if num_tokens > MAX_PROMPT_TOKENS:
        raise UsageError(TOO_MANY_TOKENS)
    return zip(
        prompts,
        samplings,
        broadcast("rid", body.rid or ""),
        broadcast("return_logprob", body.return_logprob),
        broadcast("logprob_start_len", body.logprob_start_len),
        broadcast("top_logprobs_num", body.top_logprobs_num),
        broadcast("token_ids_logprob", picked_ids),
        strict=True,
    )


def _check_token_ids(
    prompt: list[int], sampling: SamplingParams, picked_ids: list[int] | None, vocab_size: int
) -> None:
    """Raise UsageError if any field holds a token id outside the vocabulary."""
    fields = {
        "input_ids": prompt,
        "stop_token_ids": sampling.stop_token_ids,
        "logit_bias": list(sampling.logit_bias),
        "token_ids_logprob": picked_ids,
    }
    for name, tokens in fields.items():
        if tokens and not 0 <= min(tokens) <= max(tokens) < vocab_size:
            raise UsageError(f"{name} has a token outside the vocabulary of {vocab_size}.")


async def _tokenize(
    body: GenerateBody, context_length: int, encoder: PromptEncoder, add_special_tokens: bool
) -> tuple[list[list[int]], bool]:
    """Return each prompt's token ids, and whether the body held a batch of prompts."""
    inputs: Any = body.input_ids if body.text is None else body.text
    if (body.text is None) == (body.input_ids is None):
        raise UsageError("Give either text or input_ids.")
    if not inputs:
        raise UsageError("The prompt is empty.")
    is_batch = isinstance(inputs, list) and not isinstance(inputs[0], int)
    prompts = inputs if is_batch else [inputs]
    if body.text is None:
        return prompts, is_batch
    return await encoder.encode(prompts, context_length, add_special_tokens), is_batch


def _max_new_tokens(prompt: list[int], sampling: SamplingParams, context_length: int) -> int:
    """Return the limit on a prompt's output. Raise UsageError if the two do not fit in the context."""
    if not prompt:
        raise UsageError("A prompt is empty.")
    limit = sampling.max_new_tokens
    if limit is None:
        limit = max(context_length - len(prompt), 0)
    if len(prompt) + limit > context_length:
        raise UsageError(
            f"The prompt's {len(prompt)} tokens and max_new_tokens of {limit} "
            f"exceed the context length of {context_length}."
        )
    if sampling.min_new_tokens > limit:
        raise UsageError(f"min_new_tokens is {sampling.min_new_tokens}, but max_new_tokens is {limit}.")
    return limit
