"""One client for SGLang servers, the built-in engine included, and for OpenAI-compatible ones."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from nibbleflow.client.connection import Connection, RefusedError
from nibbleflow.client.identity import fetch_model_info, get_optional, identify_server
from nibbleflow.engine.execution import describe_execution
from nibbleflow.errors import NibbleflowError, UnreachableError, UsageError
from nibbleflow.evaluate.fidelity import TOP_TOKENS, PositionLogprobs
from nibbleflow.evaluate.protocols import Prompt
from nibbleflow.evaluate.task import EvalTask

GENERATE_BATCH_SIZE = 32  # prompts in one /generate request
MAX_REPLY_TOKENS = 512  # that are read for fidelity
REPLY_SECONDS = 6 * 3600  # on a CPU, a whole data set may be answered only at its end


class Query(NamedTuple):
    """A prompt, with the seed for sampling its completion."""

    prompt: Prompt
    seed: int


class Completion(NamedTuple):
    """What a server generated for one query."""

    text: str
    truncated: bool
    num_tokens: int
    weight_version: str | None
    seconds: float


class PromptLogprobs(NamedTuple):
    """A server's top logprobs at each position of a prompt but the first."""

    positions: list[PositionLogprobs]
    weight_version: str | None


class ModelServer:
    """A connection to a server under evaluation. `info` is empty unless it speaks SGLang's protocol."""

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        served_model: str | None = None,
        timeout: float = REPLY_SECONDS,
    ) -> None:
        self._http = Connection(url.rstrip("/").removesuffix("/v1"), api_key, timeout)
        self.url = self._http.url
        try:
            self.identity = identify_server(self._http)
            self.info = self.identity.model_info
            self._model = (
                served_model
                or self.info.get("served_model_name")
                or self.info.get("model_path")
                or self._only_served_model()
            )
        except BaseException:
            self._http.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    @property
    def engine(self) -> str:
        """A description of what runs the model, for reports."""
        if "execution" in self.info:
            return f"{self.identity.title}; {describe_execution(self.info)}"
        if self.identity.kind != "unknown":
            return self.identity.title
        return "an external server" if self.info else f"an OpenAI-compatible server of {self._model}"

    def model_info(self) -> dict[str, Any]:
        """Fetch SGLang's model info, or return an empty dictionary if the server has none."""
        return fetch_model_info(self._http)

    def batch_size(self, task: EvalTask) -> int:
        """Return how many prompts go in one request. /generate takes several, but not through a router."""
        takes_lists = self._uses_generate(task) and self.identity.kind != "sglang-router"
        return GENERATE_BATCH_SIZE if takes_lists else 1

    def complete(self, queries: Sequence[Query], task: EvalTask) -> list[Completion]:
        """Generate a completion for each query, with the task's sampling parameters."""
        if self._uses_generate(task):
            return self._complete_sglang(queries, task)
        return [self._complete_openai(query, task) for query in queries]

    def prompt_logprobs(self, text: str) -> PromptLogprobs:
        """Fetch the top logprobs at each position of `text` but the first."""
        return self._logprobs_after(text, 0)

    def reply_logprobs(self, prompt: Prompt, reply: str, task: EvalTask) -> PromptLogprobs:
        """Fetch the top logprobs at each position of a reply to `prompt`, and at the one where it ends."""
        asked = (
            {"prompt": prompt} if isinstance(prompt, str) else {"messages": prompt, **_thinking_switch(task)}
        )
        prompt_ids = self._tokenize(asked)
        reply_ids = self._tokenize({"prompt": reply, "add_special_tokens": False}) if reply else []
        # Any token will do at the end. It only makes the server say how likely the model is to stop there.
        token_ids = [*prompt_ids, *reply_ids, prompt_ids[-1]][: len(prompt_ids) + MAX_REPLY_TOKENS]
        if context_length := self.identity.context_length:
            token_ids = token_ids[: context_length - 2]
        return self._logprobs_after(token_ids, len(prompt_ids) - 1)

    def _tokenize(self, body: dict[str, Any]) -> list[int]:
        return self._http.json("POST", "/tokenize", {"model": self._model, **body})["tokens"]

    def _logprobs_after(self, prompt: str | list[int], position: int) -> PromptLogprobs:
        if self.info:
            return self._prompt_logprobs_sglang(prompt, position)
        logprobs = self._prompt_logprobs_openai(prompt)
        return logprobs._replace(positions=logprobs.positions[position:])

    def _uses_generate(self, task: EvalTask) -> bool:
        return bool(self.info) and task.protocol.name != "chat"

    def _complete_sglang(self, queries: Sequence[Query], task: EvalTask) -> list[Completion]:
        prompts = [query.prompt for query in queries]
        shared_params = {"max_new_tokens": task.max_new_tokens, **self._sampling_params(task)}
        seeded_params = [shared_params | {"sampling_seed": query.seed} for query in queries]
        started = time.perf_counter()
        if self.batch_size(task) > 1:
            params = seeded_params if task.protocol.temperature else shared_params
            replies = self._http.json("POST", "/generate", {"text": prompts, "sampling_params": params})
        else:
            (prompt,) = prompts
            params = seeded_params[0] if task.protocol.temperature else shared_params
            replies = [self._http.json("POST", "/generate", {"text": prompt, "sampling_params": params})]
        completions = []
        for reply, _ in zip(replies, queries, strict=True):  # raises unless each query has one reply
            meta = reply["meta_info"]
            finish_reason = meta["finish_reason"]["type"]
            _require_finished(finish_reason)
            seconds = meta.get("e2e_latency") or time.perf_counter() - started
            completion = Completion(
                text=reply["text"],
                truncated=finish_reason == "length",
                num_tokens=meta["completion_tokens"],
                weight_version=meta.get("weight_version"),
                seconds=seconds,
            )
            completions.append(completion)
        return completions

    def _complete_openai(self, query: Query, task: EvalTask) -> Completion:
        protocol = task.protocol
        body = {"model": self._model, "max_tokens": task.max_new_tokens, **self._sampling_params(task)}
        if protocol.temperature:
            body["seed"] = query.seed
        body |= _thinking_switch(task)
        is_text = isinstance(query.prompt, str)
        if is_text:
            route = "/v1/completions"
            body["prompt"] = query.prompt
        else:
            route = "/v1/chat/completions"
            body["messages"] = query.prompt
        started = time.perf_counter()
        reply = self._http.json("POST", route, body)
        (choice,) = reply["choices"]
        seconds = time.perf_counter() - started
        finish_reason = choice["finish_reason"]
        _require_finished(finish_reason)
        text = choice["text"] if is_text else _text_with_reasoning(choice["message"])
        usage = reply.get("usage") or {}
        return Completion(
            text=text,
            truncated=finish_reason == "length",
            num_tokens=usage.get("completion_tokens") or 0,
            weight_version=_openai_weight_version(reply),
            seconds=seconds,
        )

    def _sampling_params(self, task: EvalTask) -> dict[str, Any]:
        protocol = task.protocol
        params: dict[str, Any] = {"temperature": protocol.temperature, "top_p": protocol.top_p}
        # These would take what is not sent from generation_config.json. Others may refuse unknown fields.
        if self.info or self.identity.kind == "vllm":
            params |= {"top_k": protocol.top_k, "min_p": 0, "repetition_penalty": 1}
            if protocol.name != "sglang":  # the tags around a model's thinking may be special tokens
                params["skip_special_tokens"] = False
        elif protocol.top_k > 0:
            params["top_k"] = protocol.top_k
        if task.stop_strings:
            params["stop"] = task.stop_strings
        return params

    def _prompt_logprobs_sglang(self, prompt: str | list[int], position: int) -> PromptLogprobs:
        # With one new token, SGLang takes the path of every other request instead of a special one.
        max_new_tokens = 0 if "execution" in self.info else 1
        body = {
            "text" if isinstance(prompt, str) else "input_ids": prompt,
            "sampling_params": {"max_new_tokens": max_new_tokens, "temperature": 0},
            "return_logprob": True,
            "logprob_start_len": position,
            "top_logprobs_num": TOP_TOKENS,
            "return_text_in_logprobs": True,
        }
        meta = self._http.json("POST", "/generate", body)["meta_info"]
        _require_finished(meta["finish_reason"]["type"])
        token_entries = meta["input_token_logprobs"][1:]
        top_entries = meta["input_top_logprobs"][1:]
        positions = []
        for (_, token_id, token_text), top in zip(token_entries, top_entries, strict=True):
            # Backwards, so that of two tokens with the same text the likelier one stays.
            top_logprobs = {_token_name(top_id, top_text): logprob for logprob, top_id, top_text in top[::-1]}
            positions.append(PositionLogprobs(_token_name(token_id, token_text), top_logprobs))
        return PromptLogprobs(positions, meta.get("weight_version"))

    def _prompt_logprobs_openai(self, prompt: str | list[int]) -> PromptLogprobs:
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": 1,
            "temperature": 0,
            "echo": True,
            "logprobs": TOP_TOKENS,
        }
        reply = self._http.json("POST", "/v1/completions", body)
        choice = reply["choices"][0]
        if self.identity.kind == "vllm" and choice.get("prompt_logprobs"):
            return PromptLogprobs(list(map(_vllm_position, choice["prompt_logprobs"][1:])), None)
        logprobs = choice.get("logprobs") or {}
        usage = reply.get("usage") or {}
        all_tokens = logprobs.get("tokens") or []  # the prompt's, and the one that was generated
        all_top_logprobs = logprobs.get("top_logprobs") or []
        num_prompt_tokens = usage.get("prompt_tokens") or len(all_tokens) - 1
        tokens = all_tokens[1:num_prompt_tokens]
        top_logprobs = all_top_logprobs[1:num_prompt_tokens]
        if not top_logprobs or len(top_logprobs) < num_prompt_tokens - 1 or not all(top_logprobs):
            raise RefusedError("/v1/completions does not give the top tokens of a prompt")
        positions = list(map(PositionLogprobs, tokens, top_logprobs))
        return PromptLogprobs(positions, _openai_weight_version(reply))

    def _only_served_model(self) -> str:
        """Return the model that /v1/models lists, and raise unless there is exactly one."""
        models = get_optional(self._http, "/v1/models").get("data") or []
        names = [model.get("id") for model in models]
        if not names:
            raise NibbleflowError(
                f"{self.url} has neither SGLang's /get_model_info nor a model under /v1/models. "
                "Check the URL, or name the model with --served-model."
            )
        if len(names) > 1:
            raise UsageError(
                f"{self.url} serves {', '.join(map(str, names[:9]))}. Choose with --served-model."
            )
        return names[0]


def _thinking_switch(task: EvalTask) -> dict[str, Any]:
    """Return the request's field that sets a chat template's thinking, under both of its usual names."""
    thinking = task.protocol.thinking
    if thinking is None:
        return {}
    return {"chat_template_kwargs": dict.fromkeys(("enable_thinking", "thinking"), thinking)}


def _require_finished(finish_reason: str | None) -> None:
    """Raise UnreachableError if the server aborted the request, so that it is tried again."""
    if finish_reason not in ("stop", "eos", "length"):
        raise UnreachableError(f"The server aborted a question (finish reason: {finish_reason}).")


def _token_name(token_id: int, text: str) -> str:
    """Name a token by its text, or by its id if it is part of a character and has no text of its own."""
    return text if text and "\ufffd" not in text else f"\ufffd{token_id}"


def _vllm_position(entries: dict[str, dict[str, Any]]) -> PositionLogprobs:
    """Read vLLM's own form, which lists the prompt's token and then the top ones, by their ids.

    Its OpenAI form lists them by text, where the least likely of all tokens without a text hides the others.
    """
    named = [
        (_token_name(int(token_id), entry["decoded_token"]), entry["logprob"])
        for token_id, entry in entries.items()
    ]
    prompt_token = named[0][0]
    # Likeliest last, so that of two tokens with the same text the likelier one stays.
    return PositionLogprobs(prompt_token, dict(sorted(named, key=lambda pair: pair[1])))


def _text_with_reasoning(message: dict[str, Any]) -> str:
    """Return a chat message's text, with what the server's reasoning parser took out put back."""
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    content = message.get("content")
    text = ""
    if reasoning:
        text += f"<think>{reasoning}"
        if content:
            text += "</think>"
    return text + (content or "")


def _openai_weight_version(reply: dict[str, Any]) -> str | None:
    metadata = reply.get("metadata") or {}
    return metadata.get("weight_version")
