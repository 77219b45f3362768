"""The record of one model's evaluation."""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from nibbleflow.errors import NibbleflowError, summarize_validation_error
from nibbleflow.evaluate.fidelity import REPLIES, Probe
from nibbleflow.evaluate.protocols import EvalProtocol, exchange_text, prompt_digest
from nibbleflow.evaluate.rows import question_key
from nibbleflow.evaluate.statistics import Estimate, proportion
from nibbleflow.evaluate.task import CLASSIC_SCORERS, EvalTask, describe_task, task_conditions
from nibbleflow.files.tables import read_text

BULKY_FIELDS: Any = {"answers": True, "probe": True, "suites": {"__all__": {"answers", "probe"}}}
LOGPROB_FIELDS: Any = {"probe": True, "suites": {"__all__": {"probe"}}}
LM_EVAL = "lm-eval"  # the engine of an evaluation that was read from its sample log
Precision = Literal["W4A16", "W4A4"]


class Answer(BaseModel):
    """A model's graded answer to one trial of one question."""

    question: str
    expected: str | None  # None without labels
    given: str | None  # the answer that was read from the output
    correct: bool
    truncated: bool
    output: str
    prompt_sha256: str | None = None
    trial: int = 0
    seconds: float | None = None


class Evaluation(BaseModel):
    """One model's answers and score on one task.

    Fields with a default are absent from the evaluations inside a result of format version 1.
    """

    format_version: Literal[1, 2] = 1  # 2 if it has suites, or a scorer other than number and choice
    model: str | None = None
    dataset: str
    exam: str  # EvalTask.identity: a hash of the prompts and their right answers
    num_shots: int
    max_new_tokens: int
    protocol: EvalProtocol = EvalProtocol()
    scorer: str | None = None  # its name; None in older evaluations, which scored numbers or choices
    scorer_code: str | None = None  # a hash of a user's own scorer
    weight_version: str | None
    tokenizer: str | None = None
    engine: str
    server_kind: str | None = None  # a ServerKind
    deterministic: bool = False  # whether the same engine would give the same answers again
    emulate_w4a4: bool = False
    precision: Precision | None = None  # of weights and activations, if the weights are known to have 4 bits
    accuracy: float | None  # None without labels
    interval: tuple[float, float] | None = None
    correct: int
    total: int = Field(ge=1)  # questions times trials
    invalid: int  # replies from which the scorer could read no answer
    truncated: int
    output_tokens: int
    seconds: float
    latency: dict[str, float] = {}
    answers: list[Answer]  # a question's trials are side by side
    probe: Probe | None = None  # the top logprobs on the fidelity texts
    warnings: list[str] = []  # a sentence for each reason why the score may mislead
    suites: dict[str, "Evaluation"] = {}  # the same model's evaluations on further suites, by name

    @model_validator(mode="after")
    def _mark_format(self) -> Self:
        """Keep a version of nibbleflow that knows only the first format from misreading this."""
        if self.suites or self.scorer not in CLASSIC_SCORERS:
            self.format_version = 2
        return self

    @property
    def has_labels(self) -> bool:
        """Whether the questions have right answers."""
        return self.accuracy is not None

    @property
    def adds_up(self) -> bool:
        """Whether the answers agree with the score, in every suite too."""
        num_correct = sum(answer.correct for answer in self.answers)
        is_whole = len(self.answers) == self.total and num_correct == self.correct
        return is_whole and all(suite.adds_up for suite in self.suites.values())

    def with_suites(self, suites: dict[str, "Evaluation"]) -> "Evaluation":
        """Return a copy that has these suites, and no others."""
        return Evaluation(**dict(self) | {"suites": suites})

    def first_outputs(self) -> dict[str, str]:
        """Return the output of each prompt's first trial, by the prompt's hash."""
        return {answer.prompt_sha256 or "": answer.output for answer in self.answers[:: self.protocol.trials]}

    @property
    def conditions(self) -> dict[str, object]:
        """What another evaluation must share with this one to be compared with it."""
        suites = {name: suite.conditions for name, suite in self.suites.items()}
        return task_conditions(
            self.exam, self.max_new_tokens, self.protocol, (self.scorer, self.scorer_code), suites
        )

    @property
    def speed(self) -> float:
        """The throughput, in output tokens/s."""
        return self.output_tokens / max(self.seconds, 1e-3)

    @property
    def estimate(self) -> Estimate:
        """The accuracy with its 95% interval."""
        return proportion(self.mean_by_question(lambda answer: answer.correct), self.protocol.trials)

    def mean_by_question(self, measure: Callable[[Answer], float]) -> list[float]:
        """Return, for each question, the mean of `measure` over its trials.

        A question that was asked again, as nibbleflow 0.3 did with a repeated row, counts once.
        """
        trials = self.protocol.trials
        starts: dict[str, int] = {}
        for start in range(0, self.total, trials):
            starts.setdefault(question_key(self.answers[start].question), start)
        return [fmean(map(measure, self.answers[start : start + trials])) for start in starts.values()]

    @property
    def num_repeats(self) -> int:
        """The number of times that a question was asked again."""
        return self.total // self.protocol.trials - len(self.mean_by_question(bool))

    def restrict_to_task(self, task: EvalTask) -> "Evaluation | None":
        """Cut this evaluation down to `task`, which has only its first questions and texts.

        Return None if `task` asks other questions, asks them in another way, or has other replies to read.
        """
        trials = task.protocol.trials
        task_questions = [
            (prompt_digest(prompt), str(problem.answer) if task.has_labels else None)
            for prompt, problem in zip(task.prompts(), task.problems, strict=True)
        ]
        answers = self.answers[: len(task_questions) * trials]
        answered_questions = [(answer.prompt_sha256, answer.expected) for answer in answers[::trials]]
        if self.protocol != task.protocol or self.max_new_tokens != task.max_new_tokens:
            return None
        if answered_questions != task_questions:
            return None
        probe = self.probe if task.texts else None
        if probe:
            counts = {kind: len(texts) for kind, texts in task.texts.items()} | {
                REPLIES: task.num_replies_read
            }
            readings = {kind: texts[: counts[kind]] for kind, texts in probe.readings.items()}
            probe = probe.model_copy(update={"readings": readings})
            replies = [exchange_text(*exchange) for exchange in task.exchanges(task.replies)]
            if replies and not probe.has_read_only(REPLIES, replies):
                return None
        changes: dict[str, Any] = {
            "exam": task.identity,
            **task.scorer_fields,
            "probe": probe,
            "suites": {},
        }
        return self.model_copy(update=changes).with_answers(answers)

    def with_answers(self, answers: list[Answer]) -> "Evaluation":
        """Return a copy with other answers, and the score and interval that follow from them."""
        marked = self.model_copy(update=tally(answers))
        marked.interval = (marked.estimate.low, marked.estimate.high) if marked.has_labels else None
        return marked

    def brief(self) -> dict[str, Any]:
        """Return the JSON form without the answers and logprobs."""
        return self.model_dump(mode="json", exclude=BULKY_FIELDS)

    def describe_score(self) -> str:
        """Describe the accuracy and its interval in one line."""
        if self.accuracy is None:
            return f"{self.total:,} replies, without labels"
        estimate = self.estimate
        interval = f"{estimate.low:.1%} to {estimate.high:.1%}"
        return f"{self.accuracy:.1%} ({self.correct} of {self.total}; {interval})"

    def describe_task(self) -> str:
        """Describe the data set, shots, protocol and scorer in one line."""
        if self.engine == LM_EVAL:
            return f"{self.dataset}, {self.scorer}"
        return describe_task(self.dataset, self.num_shots, self.protocol, self.scorer)


def tally(answers: list[Answer]) -> dict[str, Any]:
    """Return the fields of an evaluation that follow from its answers."""
    correct = sum(answer.correct for answer in answers)
    has_labels = answers[0].expected is not None
    return {
        "answers": answers,
        "accuracy": correct / len(answers) if has_labels else None,
        "correct": correct,
        "total": len(answers),
        "invalid": sum(answer.given is None for answer in answers) if has_labels else 0,
        "truncated": sum(answer.truncated for answer in answers),
    }


def require_comparable(first: dict[str, object], second: dict[str, object]) -> None:
    """Raise NibbleflowError, naming the first difference, if two evaluations' conditions differ."""
    for name in first | second:
        if first.get(name) != second.get(name):
            difference = f"{name} ({first.get(name, 'not set')} and {second.get(name, 'not set')})"
            raise NibbleflowError(f"The two evaluations cannot be compared: they differ in {difference}.")


def read_evaluation(path: Path) -> Evaluation:
    """Read and validate a file that `eval --json` wrote."""
    try:
        evaluation = Evaluation.model_validate_json(read_text(path))
    except ValidationError as error:
        raise NibbleflowError(
            f"{path} is not the output of `eval --json` ({summarize_validation_error(error)})."
        ) from None
    if not evaluation.adds_up:
        raise NibbleflowError(f"{path} is damaged: its answers do not add up to its score.")
    return evaluation.model_copy(update={"model": evaluation.model or path.name})
