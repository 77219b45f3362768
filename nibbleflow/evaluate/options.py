"""What a user chooses about an evaluation, and about the gate."""

from dataclasses import dataclass
from typing import Literal

from nibbleflow.errors import UsageError
from nibbleflow.options.base import Options, option

ProtocolName = Literal["completion", "chat", "sglang"]
NAMED_SETS = ("gsm8k", "gsm8k-platinum", "word-problems")
AUTO_RESERVE = "auto"
NO_RESERVE = "none"
GSM8K_TRAIN = "gsm8k-train"
DEFAULT_NUM_SHOTS = 8
DEFAULT_MAX_NEW_TOKENS = 512
THINKING_MAX_NEW_TOKENS = 4096
DEFAULT_FIDELITY_TEXTS = 24


@dataclass(frozen=True, kw_only=True)
class TaskOptions(Options):
    """Which questions are asked, and how. None takes the protocol's own value."""

    help_panel = "Evaluation"

    dataset: str = option("gsm8k", f"The questions: {', '.join(NAMED_SETS)} or a file.")
    shots: str | None = option(None, "A file of worked examples.", default_text="GSM8K's train split")
    num_shots: int | None = option(
        None, "Number of worked examples in each prompt.", default_text=str(DEFAULT_NUM_SHOTS), ge=0
    )
    num_questions: int | None = option(
        None, "Ask only this many questions, from the first.", default_text="all", ge=1
    )
    max_new_tokens: int | None = option(
        None,
        "Most tokens in an answer.",
        default_text=f"{DEFAULT_MAX_NEW_TOKENS}; {THINKING_MAX_NEW_TOKENS} with thinking",
        ge=1,
    )
    protocol: ProtocolName | None = option(
        None, "How questions are asked and scored.", default_text="completion"
    )
    thinking: bool | None = option(
        None, "Switch a chat template's thinking on or off.", default_text="the template's"
    )
    temperature: float = option(0.0, "Sampling temperature. 0 is greedy.", ge=0, le=100)
    top_p: float = option(
        1.0, "Sample from the likeliest tokens that hold this much probability.", gt=0, le=1
    )
    top_k: int | None = option(None, "Sample from this many likeliest tokens.", default_text="all", ge=1)
    seed: int = option(0, "Seed for sampling.")
    trials: int = option(1, "Number of answers that are sampled for each question.", ge=1, le=100)
    fidelity_texts: int | None = option(
        None,
        "Number of texts of each kind on which KL is measured. 0 judges without KL.",
        default_text=f"up to {DEFAULT_FIDELITY_TEXTS}",
        ge=0,
        le=1000,
    )
    other_text: str | None = option(None, "A file of passages to measure KL on.", default_text="built-in")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.thinking is not None and self.protocol not in (None, "chat"):
            raise UsageError("Thinking is switched by a chat template, so it needs the chat protocol.")
        if not self.temperature and (self.top_p < 1 or self.top_k or self.trials > 1):
            raise UsageError("top-p, top-k and trials are for sampling, so they need a temperature above 0.")
        if self.fidelity_texts == 1:
            raise UsageError("An interval needs at least 2 fidelity texts; 0 measures no fidelity.")


@dataclass(frozen=True, kw_only=True)
class ReserveOptions(TaskOptions):
    """A task, and the questions with which a release goes on if that does not decide."""

    help_panel = "Gate"

    reserve: str = option(
        AUTO_RESERVE,
        f"More questions for an inconclusive accuracy check: a file, {GSM8K_TRAIN} or {NO_RESERVE}. "
        f"{AUTO_RESERVE} takes {GSM8K_TRAIN} when all of GSM8K is asked on a GPU.",
    )
    reserve_questions: int | None = option(
        None, "Use at most this many of the reserve's questions.", default_text="all", ge=1
    )


@dataclass(frozen=True, kw_only=True)
class GateOptions(Options):
    """The limits that a candidate must prove to keep. A verdict stores them as its `policy`."""

    help_panel = "Gate"

    margin: float = option(3.0, "Points of accuracy that the model may lose.", ge=0, le=100)
    confidence: float = option(0.95, "Confidence level of the gate's one-sided bounds.", ge=0.5, lt=1)
    max_kl: float = option(0.1, "Largest KL divergence from the reference, on each kind of text.", ge=0)
    max_truncated: float = option(5.0, "Points by which the share of cut-off answers may rise.", ge=0, le=100)


@dataclass(frozen=True, kw_only=True)
class RemoteOptions(Options):
    """How a running server is asked."""

    help_panel = "Server"

    api_key: str | None = option(
        None, "The key of a server that is given by URL.", secret=True, envvar="NIBBLEFLOW_API_KEY"
    )
    served_model: str | None = option(None, "Which of a server's models to ask.")
    parallel: int | None = option(
        None, "Most questions that are asked at once.", default_text="2048 or 256", ge=1, le=8192
    )
