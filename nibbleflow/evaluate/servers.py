"""One way to ask questions of an SGLang server, ours included, or of an OpenAI-compatible one."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from nibbleflow.client.connection import Connection, RefusedError
from nibbleflow.engine.execution import describe_execution
from nibbleflow.errors import NibbleflowError, UnreachableError, UsageError
from nibbleflow.evaluate.fidelity import TOP_TOKENS, Position
from nibbleflow.evaluate.protocols import STOPS, Prompt
from nibbleflow.evaluate.task import EvalTask

BATCH = 32  # prompts in one /generate request
REPLY_SECONDS = 6 * 3600  # on a CPU, a whole data set may be answered only at its end
ABSENT = (200, 404, 405, 501)  # 200 is a web page that answers at every path


class Query(NamedTuple):
    prompt: Prompt
    seed: int


class Completion(NamedTuple):
    text: str
    truncated: bool
    tokens: int
    weight_version: str | None
    seconds: float


class ModelServer:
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
            self.info = self.model_info()
            self._model = served_model or self.info.get("served_model_name") or self.info.get("model_path")
            self._model = self._model or self._only_model()
        except BaseException:
            self._http.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    @property
    def engine(self) -> str:
        return describe_execution(self.info) if self.info else f"an OpenAI-compatible server of {self._model}"

    def model_info(self) -> dict[str, Any]:
        """Empty unless the server speaks SGLang's protocol."""
        found = (self._get_if_there(route) for route in ("/get_model_info", "/model_info"))
        return next((info for info in found if "model_path" in info), {})

    def batch_size(self, task: EvalTask) -> int:
        return BATCH if self.info and task.protocol.name != "chat" else 1

    def ask(self, asks: Sequence[Query], task: EvalTask) -> list[Completion]:
        if self.batch_size(task) > 1:
            return self._generate(asks, task)
        return [self._complete(ask, task) for ask in asks]

    def read(self, text: str) -> tuple[list[Position], str | None]:
        """The top tokens at each position of `text` but the first, and the weights' version."""
        if not self.info:
            return self._read_by_echo(text)
        body: dict[str, Any] = {"text": text, "sampling_params": {"max_new_tokens": 0, "temperature": 0}}
        body |= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": TOP_TOKENS}
        meta = self._http.json("POST", "/generate", body | {"return_text_in_logprobs": True})["meta_info"]
        _require_finished(meta["finish_reason"]["type"])
        pairs = zip(meta["input_token_logprobs"][1:], meta["input_top_logprobs"][1:], strict=True)
        positions = [
            Position(_name(*token[1:]), {_name(*which): logprob for logprob, *which in top[::-1]})
            for token, top in pairs
        ]
        return positions, meta.get("weight_version")

    def _generate(self, asks: Sequence[Query], task: EvalTask) -> list[Completion]:
        common = {"max_new_tokens": task.max_new_tokens, **self._sampling(task)}
        seeded = [common | {"sampling_seed": ask.seed} for ask in asks]
        body = {
            "text": [ask.prompt for ask in asks],
            "sampling_params": seeded if common["temperature"] else common,
        }
        started = time.perf_counter()
        replies = []
        for reply, _ in zip(self._http.json("POST", "/generate", body), asks, strict=True):
            meta = reply["meta_info"]
            truncated = _require_finished(meta["finish_reason"]["type"])
            seconds = meta.get("e2e_latency") or time.perf_counter() - started
            replies.append(
                Completion(
                    reply["text"], truncated, meta["completion_tokens"], meta.get("weight_version"), seconds
                )
            )
        return replies

    def _complete(self, ask: Query, task: EvalTask) -> Completion:
        body = {"model": self._model, "max_tokens": task.max_new_tokens, **self._sampling(task)}
        body |= {"seed": ask.seed} if task.protocol.temperature else {}
        if task.protocol.thinking is not None:
            body["chat_template_kwargs"] = dict.fromkeys(
                ("enable_thinking", "thinking"), task.protocol.thinking
            )
        is_text = isinstance(ask.prompt, str)
        started = time.perf_counter()
        route, field = ("/v1/completions", "prompt") if is_text else ("/v1/chat/completions", "messages")
        reply = self._http.json("POST", route, body | {field: ask.prompt})
        (choice,) = reply["choices"]
        seconds = time.perf_counter() - started
        truncated = _require_finished(choice["finish_reason"])
        text = choice["text"] if is_text else _with_reasoning(choice["message"])
        tokens = (reply.get("usage") or {}).get("completion_tokens") or 0
        return Completion(text, truncated, tokens, _version(reply), seconds)

    def _sampling(self, task: EvalTask) -> dict[str, Any]:
        protocol = task.protocol
        sampling: dict[str, Any] = {"temperature": protocol.temperature, "top_p": protocol.top_p}
        if self.info:  # or its chat route would take them from the model's generation_config.json
            sampling |= {"top_k": protocol.top_k, "min_p": 0, "repetition_penalty": 1}
        elif protocol.top_k > 0:
            sampling["top_k"] = protocol.top_k
        return sampling | ({"stop": STOPS[protocol.name]} if STOPS[protocol.name] else {})

    def _read_by_echo(self, text: str) -> tuple[list[Position], str | None]:
        body = {"model": self._model, "prompt": text, "max_tokens": 1, "temperature": 0}
        reply = self._http.json("POST", "/v1/completions", body | {"echo": True, "logprobs": TOP_TOKENS})
        scored = reply["choices"][0].get("logprobs") or {}
        asked = (reply.get("usage") or {}).get("prompt_tokens") or len(scored.get("tokens") or ()) - 1
        tokens, tops = ((scored.get(name) or [])[1:asked] for name in ("tokens", "top_logprobs"))
        if not tops or len(tops) < asked - 1 or not all(tops):
            raise RefusedError("/v1/completions does not give the top tokens of a prompt")
        return list(map(Position, tokens, tops)), _version(reply)

    def _only_model(self) -> str:
        names = [entry.get("id") for entry in self._get_if_there("/v1/models").get("data") or ()]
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

    def _get_if_there(self, route: str) -> dict[str, Any]:
        try:
            found = self._http.json("GET", route)
        except RefusedError as error:
            if error.status not in ABSENT:
                raise
            return {}
        return found if isinstance(found, dict) else {}


def _require_finished(reason: str | None) -> bool:
    """Returns whether the answer was cut off."""
    if reason not in ("stop", "eos", "length"):
        raise UnreachableError(f"The server aborted a question (finish reason: {reason}).")
    return reason == "length"


def _name(token: int, text: str) -> str:
    """Pieces of characters have no text of their own."""
    return text if text and "\ufffd" not in text else f"\ufffd{token}"


def _with_reasoning(message: dict[str, Any]) -> str:
    """Puts back what a server's reasoning parser took out."""
    thought = message.get("reasoning_content") or message.get("reasoning")
    content = message.get("content")
    return (f"<think>{thought}{'</think>' * bool(content)}" if thought else "") + (content or "")


def _version(reply: dict[str, Any]) -> str | None:
    return (reply.get("metadata") or {}).get("weight_version")
