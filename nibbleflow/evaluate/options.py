"""What a user chooses about an evaluation, and about the gate."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nibbleflow.errors import UsageError
from nibbleflow.options.base import CommandLineForm, Options, option

ProtocolName = Literal["completion", "chat", "sglang"]
NAMED_SETS = ("gsm8k", "gsm8k-platinum", "mmlu", "mmlu-pro", "arc-easy", "arc-challenge", "word-problems")
AUTO_SCORER = "auto"
NO_LABELS = "none"
SCORER_NAMES = (AUTO_SCORER, "number", "choice", "exact", "json", NO_LABELS)
AUTO_RESERVE = "auto"
NO_RESERVE = "none"
GSM8K_TRAIN = "gsm8k-train"
DEFAULT_NUM_SHOTS = 8
DEFAULT_MAX_NEW_TOKENS = 512
THINKING_MAX_NEW_TOKENS = 4096
DEFAULT_FIDELITY_TEXTS = 24
DEFAULT_REPLIES_READ = 128
MAX_SUITES = 100
SUITE_FILES = ("dataset", "shots", "source_log", "candidate_log")  # the keys of a suite that may name a file
# How the model is asked carries over to a suite. What belongs to one data set does not.
INHERITED_BY_SUITES = (
    "num_questions",
    "max_new_tokens",
    "protocol",
    "thinking",
    "temperature",
    "top_p",
    "top_k",
    "seed",
    "trials",
)


def anchored_scorer(scorer: str, folder: Path) -> str:
    """Name a user's function by its file's absolute path, if that file is found from `folder`."""
    module, _, function = scorer.rpartition(":")
    if module.endswith(".py"):
        return f"{(folder / Path(module).expanduser()).absolute()}:{function}"
    path = folder / f"{module}.py"
    return f"{path.absolute()}:{function}" if module and path.is_file() else scorer


def _read_suites(texts: list[str] | None) -> list[dict[str, Any]] | None:
    """Read each --suite, which is a data set or a JSON object."""
    suites = []
    for text in texts or []:
        try:
            suites.append(json.loads(text) if text.lstrip().startswith("{") else {"dataset": text})
        except json.JSONDecodeError as error:
            raise UsageError(f"--suite {text} is not valid JSON ({error.msg}).") from None
    return suites or None


@dataclass(frozen=True, kw_only=True)
class QuestionOptions(Options):
    """Which questions are asked, and how. None takes the protocol's own value."""

    help_panel = "Evaluation"

    dataset: str = option("gsm8k", f"The questions to ask: a file, or one of {', '.join(NAMED_SETS)}.")
    scorer: str = option(
        AUTO_SCORER,
        "How answers are judged: number, choice, exact, json, your own MODULE:FUNCTION, or none for prompts "
        "without answers. auto chooses where the file leaves no doubt.",
    )
    system: str | None = option(None, "A system prompt for the questions that have none of their own.")
    shots: str | None = option(
        None,
        "A file of worked examples (shots), which are shown before each question.",
        default_text="GSM8K's train split, for numeric questions",
    )
    num_shots: int | None = option(
        None,
        "Show this many worked examples before each question.",
        default_text=f"{DEFAULT_NUM_SHOTS}, if there are any",
        ge=0,
    )
    num_questions: int | None = option(
        None, "Ask only this many questions, from the first.", default_text="all", ge=1
    )
    max_new_tokens: int | None = option(
        None,
        "Cut an answer off after this many tokens.",
        default_text=f"{DEFAULT_MAX_NEW_TOKENS}; {THINKING_MAX_NEW_TOKENS} with thinking",
        ge=1,
    )
    protocol: ProtocolName | None = option(
        None,
        "Ask in plain text (completion), through the chat template (chat), or as SGLang's benchmark does.",
        default_text="completion for plain numeric and multiple-choice questions, else chat",
    )
    thinking: bool | None = option(
        None, "Switch a chat template's thinking on or off.", default_text="the template's"
    )
    temperature: float = option(
        0.0, "Sample at this temperature. 0 always takes the likeliest token.", ge=0, le=100
    )
    top_p: float = option(
        1.0, "Sample from the likeliest tokens that hold this much probability.", gt=0, le=1
    )
    top_k: int | None = option(None, "Sample from this many likeliest tokens.", default_text="all", ge=1)
    seed: int = option(0, "The seed from which answers are sampled.")
    trials: int = option(1, "Sample this many answers to each question.", ge=1, le=100)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scorer not in SCORER_NAMES and not re.fullmatch(r"(.+\.py|\w[\w.]*):\w+", self.scorer):
            names = ", ".join(SCORER_NAMES)
            raise UsageError(f"scorer must be one of {names} or MODULE:FUNCTION, not {self.scorer!r}.")
        if self.thinking is not None and self.protocol not in (None, "chat"):
            raise UsageError("Thinking is switched by a chat template, so it needs the chat protocol.")
        if not self.temperature and (self.top_p < 1 or self.top_k or self.trials > 1):
            raise UsageError("top-p, top-k and trials are for sampling, so they need a temperature above 0.")


@dataclass(frozen=True, kw_only=True)
class SuiteOptions(QuestionOptions):
    """A further set of questions, or a pair of lm-eval's sample logs, that has checks of its own."""

    name: str | None = option(None, "The suite's name in the verdict.", default_text="its file's name")
    margin: float | None = option(None, "The margin for this suite.", default_text="--margin", ge=0, le=100)
    source_log: str | None = option(None, "The sample log that lm-eval wrote for the source.")
    candidate_log: str | None = option(None, "The sample log that lm-eval wrote for the candidate.")
    metric: str | None = option(None, "The metric to compare, if the logs have several.")
    filter: str | None = option(None, "The filter whose scores count, if the logs have several.")

    @property
    def title(self) -> str:
        """The name under which the suite is reported."""
        return self.name or ("lm-eval" if self.source_log else Path(self.dataset).stem)


@dataclass(frozen=True, kw_only=True)
class TaskOptions(QuestionOptions):
    """The questions, the texts on which KL is measured, and any further suites."""

    help_panel = "Evaluation"

    fidelity_texts: int | None = option(
        None,
        "Measure KL divergence on this many texts of each kind. 0 judges without KL.",
        default_text=f"up to {DEFAULT_FIDELITY_TEXTS}, and up to {DEFAULT_REPLIES_READ} replies",
        ge=0,
        le=1000,
    )
    other_text: str | None = option(
        None, "A file of passages, with blank lines between them, to measure KL on.", default_text="built-in"
    )
    suite: list[dict[str, Any]] | None = option(
        None,
        "A further data set that gets its own checks, or a JSON object of its settings. It can be repeated.",
        command_line=CommandLineForm(list[str] | None, None, _read_suites),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fidelity_texts == 1:
            raise UsageError("An interval needs at least 2 fidelity texts; 0 measures no fidelity.")
        titles = [suite.title for suite in self.suites]
        if len(titles) > MAX_SUITES:
            raise UsageError(f"There are {len(titles)} suites, and at most {MAX_SUITES} are allowed.")
        if repeated := next((title for title in titles if titles.count(title) > 1), None):
            raise UsageError(f"Two suites are called {repeated!r}. Give each a `name`.")

    @property
    def suites(self) -> list[SuiteOptions]:
        """List the further suites, each with what it takes over from these options."""
        suites = []
        for number, values in enumerate(self.suite or [], 1):
            try:
                suites.append(self._read_suite(values))
            except UsageError as error:
                raise UsageError(f"In suite {number}: {error}") from None
        return suites

    @property
    def has_logged_suites(self) -> bool:
        """Whether any suite is a pair of lm-eval's logs."""
        return any(suite.source_log for suite in self.suites)

    @property
    def suite_margins(self) -> dict[str, float]:
        """The margins of the suites that have their own, by name."""
        return {suite.title: suite.margin for suite in self.suites if suite.margin is not None}

    def _read_suite(self, values: dict[str, Any]) -> SuiteOptions:
        inherited = {name: getattr(self, name) for name in INHERITED_BY_SUITES}
        if self.protocol == "sglang":
            inherited["protocol"] = None
        if values.get("protocol", "chat") != "chat":
            inherited["thinking"] = None
        if values.get("temperature") == 0:
            inherited |= {"top_p": 1.0, "top_k": None, "trials": 1}
        suite = SuiteOptions.from_values(inherited | SuiteOptions.checked_values(values))
        log_keys = {"source_log", "candidate_log", "metric", "filter"}
        if not log_keys & values.keys():
            if "dataset" not in values:
                raise UsageError("It needs a `dataset`, or else a `source_log` and a `candidate_log`.")
        elif not (suite.source_log and suite.candidate_log):
            raise UsageError("lm-eval's scores need both a `source_log` and a `candidate_log`.")
        elif unused := sorted(values.keys() - log_keys - {"name", "margin"}):
            raise UsageError(f"lm-eval has asked its questions already, so leave out {', '.join(unused)}.")
        return suite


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

    margin: float = option(
        3.0, "The candidate may lose this many percentage points of accuracy.", ge=0, le=100
    )
    confidence: float = option(0.95, "Confidence level of the gate's one-sided bounds.", ge=0.5, lt=1)
    max_kl: float = option(
        0.1, "The candidate's KL divergence from the source may be this large, on each kind of text.", ge=0
    )
    max_truncated: float = option(
        5.0, "The share of answers that are cut off may rise by this many points.", ge=0, le=100
    )
    min_agreement: float = option(
        85.0,
        "Without labels, the candidate's top token must be the source's at this percentage of positions.",
        ge=0,
        le=100,
    )
    max_length_change: float = option(
        25.0, "Without labels, replies may become longer or shorter by this percentage.", ge=0
    )
    max_repeating: float = option(
        5.0,
        "Without labels, the share of replies that repeat themselves may rise by this many points.",
        ge=0,
        le=100,
    )


@dataclass(frozen=True, kw_only=True)
class RemoteOptions(Options):
    """How a running server is asked."""

    help_panel = "Server"

    api_key: str | None = option(
        None, "The key of a server that is given by URL.", secret=True, envvar="NIBBLEFLOW_API_KEY"
    )
    served_model: str | None = option(None, "Ask this one of a server's models.")
    parallel: int | None = option(
        None, "Ask at most this many questions at once.", default_text="2048 or 256", ge=1, le=8192
    )
