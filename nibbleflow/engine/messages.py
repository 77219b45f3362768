"""The messages between the front process and the worker. Those sent together form one line of JSON."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import orjson

MAX_STOP_TOKENS = 32
BUILTIN_ONLY = "Only the built-in engine takes weights without files. Save them, and reload the folder."
STILL_SERVING = "\nThe old weights are still serving."  # ends the reply to an update that has failed
# A push brings all tensors, some of them, or only those that trail a committed push and are merely checked.
PushKind = Literal["whole", "partial", "trailing"]


@dataclass(slots=True)
class StartWorker:
    """The first message to the worker, which says what to load and how."""

    options: dict[str, Any]
    model_path: str
    folder: str
    weight_version: str | None


@dataclass(slots=True)
class GenerateRequest:
    """A tokenized prompt and its sampling parameters."""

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
    picked_token_ids: list[int] = field(default_factory=list)  # scored at every position as well
    before_temperature: bool = False  # take output log-probabilities from the unscaled logits
    min_new_tokens: int = 0
    penalties: Sequence[float] = (0.0, 0.0, 1.0)  # frequency, presence, repetition
    biased_token_ids: Sequence[int] = ()
    biases: Sequence[float] = ()
    streams: bool = False  # its client sees tokens as they come, so it cannot start again
    routed_experts_start: int | None = None  # the first token whose experts are returned


@dataclass(slots=True)
class Abort:
    """Tells the worker to abort requests."""

    ids: list[int] | None  # None for all


@dataclass(slots=True)
class Command:
    """A named operation, such as a pause or a reload. Rank 0 also sends these to its followers."""

    id: int
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class CommandReply:
    """The result of the command with this id."""

    id: int
    success: bool
    message: str
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class ModelInfoUpdate:
    """Sent when the engine is ready, and again whenever what it serves changes."""

    info: dict[str, Any]
    chat: dict[str, Any]


@dataclass(slots=True)
class ProcessFailed:
    """Says why the sending process has failed and is about to exit."""

    message: str


@dataclass(slots=True)
class RequestStarted:
    """Sent when a request is first scheduled, with the number of its tokens found in the prefix cache."""

    id: int
    cached_tokens: int
    weight_version: str


@dataclass(slots=True)
class TokenOutputs:
    """A step's output: one token for each of these request ids. Right drafts make an id repeat."""

    ids: Sequence[int]
    tokens: Sequence[int]


@dataclass(slots=True)
class LogprobOutputs:
    """Log-probabilities, with one row for each token. All rows are as wide as the widest one requested."""

    ids: Sequence[int]
    of_prompt: bool
    logprobs: Sequence[float]
    top_logprobs: Sequence[Sequence[float]]
    top_tokens: Sequence[Sequence[int]]
    picked_logprobs: Sequence[Sequence[float]]


@dataclass(slots=True)
class RequestFinished:
    """Sent when a request ends, for any reason."""

    id: int
    reason: str  # stop, length, abort, error or out_of_memory
    cached_tokens: int
    weight_version: str
    routed_experts: str | None = None  # base64 of int32 [tokens, layers, top_k]
    num_verifications: int = 0  # steps in which it had drafts
    num_drafts: int = 0
    num_correct_drafts: int = 0


@dataclass(slots=True)
class RequestRestarted:
    """Sent when a request begins again, because its output so far came from weights that are gone."""

    id: int


@dataclass(slots=True)
class LoadReport:
    """The scheduler's load. It is sent when it changes, and as a heartbeat while the engine works."""

    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    paused: bool = False
    reload_id: int | None = None  # the command of the reload that is under way
    reload_phase: str | None = None
    holds_new_requests: bool = False  # for that reload
    released_memory: list[str] = field(default_factory=list)  # its tags
    has_weights: bool = True  # they are lost when their memory is released

    @property
    def is_halted(self) -> bool:
        """Whether all requests wait until someone acts."""
        return self.paused or bool(self.released_memory) or not self.has_weights


FrontMessage = StartWorker | GenerateRequest | Abort | Command
WorkerMessage = (
    CommandReply
    | ModelInfoUpdate
    | ProcessFailed
    | RequestStarted
    | TokenOutputs
    | LogprobOutputs
    | RequestFinished
    | RequestRestarted
    | LoadReport
)
_TYPES_BY_NAME = {cls.__name__: cls for cls in get_args(FrontMessage | WorkerMessage)}


def encode(*messages: FrontMessage | WorkerMessage) -> bytes:
    """Encode messages as one line, so that a last token is never seen without its request's end."""
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    return orjson.dumps([(type(message).__name__, message) for message in messages], option=options)


class MessageDecoder:
    """Turns a stream of bytes back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """Add received bytes, and return the messages that they complete."""
        self._buffer += data
        if b"\n" not in data:
            return []
        *lines, self._buffer = self._buffer.split(b"\n")
        return [_TYPES_BY_NAME[name](**fields) for line in lines for name, fields in orjson.loads(line)]
