"""The record of one model's evaluation."""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from nibbleflow.errors import NibbleflowError, summarize_validation_error
from nibbleflow.evaluate.fidelity import Probe
from nibbleflow.evaluate.protocols import EvalProtocol, prompt_digest
from nibbleflow.evaluate.rows import question_key
from nibbleflow.evaluate.statistics import Estimate, proportion
from nibbleflow.evaluate.task import EvalTask, task_conditions
from nibbleflow.files.tables import read_text

BULKY_FIELDS = {"answers", "probe"}
Precision = Literal["W4A16", "W4A4"]


class Answer(BaseModel):
    """A model's graded answer to one trial of one question."""

    question: str
    expected: str
    given: str | None  # the number or letter that was read from the output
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

    format_version: Literal[1] = 1
    model: str | None = None
    dataset: str
    exam: str  # EvalTask.identity: a hash of the prompts and their right answers
    num_shots: int
    max_new_tokens: int
    protocol: EvalProtocol = EvalProtocol()
    weight_version: str | None
    tokenizer: str | None = None
    engine: str
    server_kind: str | None = None  # a ServerKind
    deterministic: bool = False  # whether the same engine would give the same answers again
    emulate_w4a4: bool = False
    precision: Precision | None = None  # of weights and activations, if the weights are known to have 4 bits
    accuracy: float
    interval: tuple[float, float] | None = None
    correct: int
    total: int = Field(ge=1)  # questions times trials
    invalid: int  # answers that give no number or letter
    truncated: int
    output_tokens: int
    seconds: float
    latency: dict[str, float] = {}
    answers: list[Answer]  # a question's trials are side by side
    probe: Probe | None = None  # the top logprobs on the fidelity texts
    warnings: list[str] = []  # a sentence for each reason why the score may mislead

    @property
    def conditions(self) -> dict[str, object]:
        """What another evaluation must share with this one to be compared with it."""
        return task_conditions(self.exam, self.max_new_tokens, self.protocol)

    @property
    def speed(self) -> float:
        """The throughput, in output tokens/s."""
        return self.output_tokens / max(self.seconds, 1e-3)

    @property
    def estimate(self) -> Estimate:
        """The accuracy with its 95% interval."""
        return proportion(self.mean_by_question(lambda answer: answer.correct), self.protocol.trials)

    def mean_by_question(self, flag: Callable[[Answer], bool]) -> list[float]:
        """Return, for each question, the fraction of its trials for which `flag` holds.

        A question that was asked again, as nibbleflow 0.3 did with a repeated row, counts once.
        """
        trials = self.protocol.trials
        starts: dict[str, int] = {}
        for start in range(0, self.total, trials):
            starts.setdefault(question_key(self.answers[start].question), start)
        return [fmean(map(flag, self.answers[start : start + trials])) for start in starts.values()]

    @property
    def num_repeats(self) -> int:
        """The number of times that a question was asked again."""
        return self.total // self.protocol.trials - len(self.mean_by_question(bool))

    def restrict_to_task(self, task: EvalTask) -> "Evaluation | None":
        """Cut this evaluation down to `task`, which has only its first questions and texts.

        Return None if `task` asks other questions, or asks them in another way.
        """
        trials = task.protocol.trials
        task_questions = [
            (prompt_digest(prompt), str(task.protocol.expected_answer(problem)))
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
            readings = {kind: texts[: len(task.texts[kind])] for kind, texts in probe.readings.items()}
            probe = probe.model_copy(update={"readings": readings})
        restricted = self.model_copy(update={"exam": task.identity, "probe": probe, **tally(answers)})
        restricted.interval = (restricted.estimate.low, restricted.estimate.high)
        return restricted

    def brief(self) -> dict[str, Any]:
        """Return the JSON form without the answers and logprobs."""
        return self.model_dump(mode="json", exclude=BULKY_FIELDS)

    def describe_score(self) -> str:
        """Describe the accuracy and its interval in one line."""
        estimate = self.estimate
        interval = f"{estimate.low:.1%} to {estimate.high:.1%}"
        return f"{self.accuracy:.1%} ({self.correct} of {self.total}; {interval})"

    def describe_task(self) -> str:
        """Describe the data set, shots and protocol in one line."""
        return f"{self.dataset}, {self.num_shots} shots, {self.protocol}"


def tally(answers: list[Answer]) -> dict[str, Any]:
    """Return the fields of an evaluation that follow from its answers."""
    correct = sum(answer.correct for answer in answers)
    return {
        "answers": answers,
        "accuracy": correct / len(answers),
        "correct": correct,
        "total": len(answers),
        "invalid": sum(answer.given is None for answer in answers),
        "truncated": sum(answer.truncated for answer in answers),
    }


def require_comparable(first: dict[str, object], second: dict[str, object]) -> None:
    """Raise NibbleflowError, naming the first difference, if two evaluations' conditions differ."""
    for name in first:
        if first[name] != second[name]:
            difference = f"{name} ({first[name]} and {second[name]})"
            raise NibbleflowError(f"The two evaluations cannot be compared: they differ in {difference}.")


def read_evaluation(path: Path) -> Evaluation:
    """Read and validate a file that `eval --json` wrote."""
    try:
        evaluation = Evaluation.model_validate_json(read_text(path))
    except ValidationError as error:
        raise NibbleflowError(
            f"{path} is not the output of `eval --json` ({summarize_validation_error(error)})."
        ) from None
    num_correct = sum(answer.correct for answer in evaluation.answers)
    if len(evaluation.answers) != evaluation.total or num_correct != evaluation.correct:
        raise NibbleflowError(f"{path} is damaged: its answers do not add up to its score.")
    return evaluation.model_copy(update={"model": evaluation.model or path.name})
