"""Everything that decides an evaluation, but for the model."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from nibbleflow import settings
from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.datasets import load_problems
from nibbleflow.evaluate.protocols import EvalProtocol, Problem, Prompt, ProtocolName, prompt_text
from nibbleflow.files.hub import HubOptions
from nibbleflow.files.tables import read_text
from nibbleflow.options import Options
from nibbleflow.registry.inputs import local_file

OTHER_TEXT = Path(__file__).with_name("other_text.txt")  # model-written; shares nothing with calibration
SGLANG_SHOTS, SGLANG_QUESTIONS = 5, 200
THINKING_TOKENS, FIDELITY_TEXTS = 4096, 24


@dataclass(frozen=True)
class EvalTask:
    name: str
    shots: list[Problem]
    problems: list[Problem]
    protocol: EvalProtocol = field(default_factory=EvalProtocol)
    max_new_tokens: int = settings.DEFAULT_MAX_NEW_TOKENS
    texts: dict[str, list[str]] = field(default_factory=dict)  # on which fidelity is measured, by kind

    def prompts(self) -> list[Prompt]:
        return [self.protocol.prompt(self.shots, problem) for problem in self.problems]

    @property
    def identity(self) -> str:
        """Equal exactly when prompts and right answers are."""
        digest = hashlib.sha256()
        for prompt, problem in zip(self.prompts(), self.problems, strict=True):
            digest.update(f"{prompt_text(prompt)}\0{self.protocol.expected(problem)}\0".encode())
        return digest.hexdigest()[:16]

    @property
    def conditions(self) -> dict[str, object]:
        return conditions(self.identity, self.max_new_tokens, self.protocol)


def conditions(identity: str, max_new_tokens: int, protocol: EvalProtocol) -> dict[str, object]:
    """What two evaluations must share to be compared."""
    return {"protocol": str(protocol), "token limit": max_new_tokens, "questions and shots": identity}


class TaskOptions(Options):
    """None takes the protocol's own value."""

    dataset: str = settings.DEFAULT_DATASET
    shots: str | None = None
    num_shots: int | None = Field(None, ge=0)
    num_questions: int | None = Field(None, ge=1)
    max_new_tokens: int | None = Field(None, ge=1)
    protocol: ProtocolName | None = None
    thinking: bool | None = None
    temperature: float = Field(0, ge=0, le=100)
    top_p: float = Field(1, gt=0, le=1)
    top_k: int | None = Field(None, ge=1)
    seed: int = 0
    trials: int = Field(1, ge=1, le=100)
    fidelity_texts: int | None = Field(None, ge=0, le=1000)
    other_text: str | None = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.thinking is not None and self.protocol not in (None, "chat"):
            raise ValueError("thinking is switched by a chat template, so it needs the chat protocol")
        if not self.temperature and (self.top_p < 1 or self.top_k or self.trials > 1):
            raise ValueError("top-p, top-k and trials are for sampling, so they need a temperature above 0")
        if self.fidelity_texts == 1:
            raise ValueError("an interval needs at least 2 fidelity texts; 0 measures no fidelity")
        return self

    def load(self, hub: HubOptions) -> EvalTask:
        name = self.protocol or ("completion" if self.thinking is None else "chat")
        sampling = self.model_dump(
            include={"temperature", "top_p", "top_k", "seed", "trials"}, exclude_none=True
        )
        protocol = EvalProtocol(name=name, thinking=self.thinking, **sampling if self.temperature else {})
        as_sglang = name == "sglang"
        usual_shots = SGLANG_SHOTS if as_sglang else 0 if self.thinking else settings.DEFAULT_NUM_SHOTS
        num_shots = usual_shots if self.num_shots is None else self.num_shots
        shots, problems = load_problems(self.dataset, self.shots, num_shots, hub, as_sglang)
        asked = problems[: self.num_questions or (SGLANG_QUESTIONS if as_sglang else None)]
        tokens = self.max_new_tokens or (
            THINKING_TOKENS if self.thinking else settings.DEFAULT_MAX_NEW_TOKENS
        )
        return EvalTask(
            Path(self.dataset).name, shots, asked, protocol, tokens, self._texts(problems, len(asked))
        )

    def _texts(self, problems: list[Problem], asked: int) -> dict[str, list[str]]:
        count = max(2, min(FIDELITY_TEXTS, asked)) if self.fidelity_texts is None else self.fidelity_texts
        if not count:
            return {}
        with local_file(self.other_text or OTHER_TEXT) as path:
            passages = [text.strip() for text in read_text(path).split("\n\n") if text.strip()]
        if len(passages) < 2:
            raise NibbleflowError(f"{path} needs at least 2 passages, with a blank line between them.")
        worked = [f"Question: {problem.question}\nAnswer: {problem.solution}" for problem in problems[:count]]
        return {"questions": worked, "other text": passages[:count]}
