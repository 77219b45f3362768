"""What the front process and the worker tell each other: one JSON line for what is said at one time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

import orjson

MAX_STOP_TOKENS = 32


@dataclass(slots=True)
class Start:
    options: dict[str, Any]
    model_path: str
    folder: str
    weight_version: str | None


@dataclass(slots=True)
class GenerateRequest:
    id: int
    prompt: list[int]
    max_new_tokens: int
    temperature: float = 0.0
    top_k: int = -1
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    logprobs: bool = False
    logprob_start: int = -1  # the first prompt token whose successor is scored; -1 for none
    top_logprobs: int = 0
    picked_token_ids: list[int] = field(default_factory=list)
    before_temperature: bool = False  # where output log-probabilities are taken
    min_new_tokens: int = 0
    penalties: Sequence[float] = (0.0, 0.0, 1.0)  # frequency, presence, repetition
    biased_token_ids: Sequence[int] = ()
    biases: Sequence[float] = ()


@dataclass(slots=True)
class Abort:
    ids: list[int] | None  # None for all


@dataclass(slots=True)
class Command:
    id: int
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class CommandReply:
    id: int
    success: bool
    message: str
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Serving:
    """Sent when the engine is ready, and again whenever what it serves changes."""

    info: dict[str, Any]
    chat: dict[str, Any]


@dataclass(slots=True)
class Broken:
    message: str


@dataclass(slots=True)
class Started:
    id: int
    cached_tokens: int
    weight_version: str


@dataclass(slots=True)
class Tokens:
    ids: Sequence[int]
    tokens: Sequence[int]


@dataclass(slots=True)
class Logprobs:
    """One row a token. Rows are as wide as the widest request among them asked for."""

    ids: Sequence[int]
    of_prompt: bool
    logprobs: Sequence[float]
    top_logprobs: Sequence[Sequence[float]]
    top_tokens: Sequence[Sequence[int]]
    picked_logprobs: Sequence[Sequence[float]]


@dataclass(slots=True)
class Finished:
    id: int
    reason: str  # stop, length, abort or error
    cached_tokens: int
    weight_version: str


@dataclass(slots=True)
class Restarted:
    """The request's output so far came from weights that are gone. It begins again."""

    id: int


@dataclass(slots=True)
class LoadReport:
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    paused: bool = False


FrontMessage = Start | GenerateRequest | Abort | Command
WorkerMessage = (
    CommandReply | Serving | Broken | Started | Tokens | Logprobs | Finished | Restarted | LoadReport
)
_KINDS = {kind.__name__: kind for kind in get_args(FrontMessage | WorkerMessage)}


def encode(*messages: FrontMessage | WorkerMessage) -> bytes:
    """They arrive together, so that a last token is never seen without its request's end."""
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    return orjson.dumps([(type(message).__name__, message) for message in messages], option=options)


class MessageDecoder:
    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        self._partial += data
        if b"\n" not in data:
            return []
        *lines, self._partial = self._partial.split(b"\n")
        return [_KINDS[kind](**fields) for line in lines for kind, fields in orjson.loads(line)]
