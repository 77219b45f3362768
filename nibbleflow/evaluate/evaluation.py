"""The record of one model's evaluation."""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from nibbleflow.errors import NibbleflowError, summarize
from nibbleflow.evaluate.fidelity import Probe
from nibbleflow.evaluate.protocols import EvalProtocol, prompt_digest
from nibbleflow.evaluate.statistics import Estimate, proportion
from nibbleflow.evaluate.task import EvalTask, conditions
from nibbleflow.files.tables import read_text

BULKY = {"answers", "probe"}


class Answer(BaseModel):
    question: str
    expected: str
    given: str | None
    correct: bool
    truncated: bool
    output: str
    prompt_sha256: str | None = None
    trial: int = 0
    seconds: float | None = None


class Evaluation(BaseModel):
    """Fields with a default are absent from the evaluations inside a result of format version 1."""

    format_version: Literal[1] = 1
    model: str | None = None
    dataset: str
    exam: str  # the task's identity
    num_shots: int
    max_new_tokens: int
    protocol: EvalProtocol = EvalProtocol()
    weight_version: str | None
    tokenizer: str | None = None
    engine: str
    emulate_w4a4: bool = False
    accuracy: float
    interval: tuple[float, float] | None = None
    correct: int
    total: int = Field(ge=1)  # questions times trials
    invalid: int
    truncated: int
    output_tokens: int
    seconds: float
    latency: dict[str, float] = {}
    answers: list[Answer]  # a question's trials are side by side
    probe: Probe | None = None

    @property
    def conditions(self) -> dict[str, object]:
        return conditions(self.exam, self.max_new_tokens, self.protocol)

    @property
    def speed(self) -> float:
        return self.output_tokens / max(self.seconds, 1e-3)

    @property
    def estimate(self) -> Estimate:
        return proportion(self.by_question(lambda answer: answer.correct), self.protocol.trials)

    def by_question(self, flag: Callable[[Answer], bool]) -> list[float]:
        trials = self.protocol.trials
        return [fmean(map(flag, self.answers[at : at + trials])) for at in range(0, self.total, trials)]

    def excerpt(self, task: EvalTask) -> "Evaluation | None":
        """As if it had been of `task`, if that has the first of its questions and texts."""
        trials = task.protocol.trials
        asked = list(zip(task.prompts(), task.problems, strict=True))
        answers = self.answers[: len(asked) * trials]
        wanted = [(prompt_digest(prompt), str(task.protocol.expected(problem))) for prompt, problem in asked]
        found = [(answer.prompt_sha256, answer.expected) for answer in answers[::trials]]
        if (self.protocol, self.max_new_tokens, found) != (task.protocol, task.max_new_tokens, wanted):
            return None
        probe = self.probe if task.texts else None
        if probe:
            readings = {kind: some[: len(task.texts[kind])] for kind, some in probe.readings.items()}
            probe = probe.model_copy(update={"readings": readings})
        return self.model_copy(update={"exam": task.identity, "probe": probe, **tally(answers)})

    def brief(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=BULKY)

    def score(self) -> str:
        estimate = self.estimate
        return (
            f"{self.accuracy:.1%} ({self.correct} of {self.total}; {estimate.low:.1%} to {estimate.high:.1%})"
        )

    def questions(self) -> str:
        return f"{self.dataset}, {self.num_shots} shots, {self.protocol}"


def tally(answers: list[Answer]) -> dict[str, Any]:
    """The fields of an evaluation that follow from its answers."""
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
    if differing := [
        f"{name} ({first[name]} and {second[name]})" for name in first if first[name] != second[name]
    ]:
        raise NibbleflowError(f"The two evaluations cannot be compared: they differ in {differing[0]}.")


def read_evaluation(path: Path) -> Evaluation:
    try:
        evaluation = Evaluation.model_validate_json(read_text(path))
    except ValidationError as error:
        raise NibbleflowError(f"{path} is not the output of `eval --json` ({summarize(error)}).") from None
    counted = len(evaluation.answers), sum(answer.correct for answer in evaluation.answers)
    if counted != (evaluation.total, evaluation.correct):
        raise NibbleflowError(f"{path} is damaged: its answers do not add up to its score.")
    return evaluation.model_copy(update={"model": evaluation.model or path.name})
