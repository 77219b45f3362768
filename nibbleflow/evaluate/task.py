"""The evaluation task: everything that decides an evaluation, except the model."""

import hashlib
import re
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.datasets import GSM8K_TEST_DIGEST, HUB_DATASETS, load_problems
from nibbleflow.evaluate.options import (
    DEFAULT_FIDELITY_TEXTS,
    DEFAULT_MAX_NEW_TOKENS,
    DEFAULT_NUM_SHOTS,
    THINKING_MAX_NEW_TOKENS,
    TaskOptions,
)
from nibbleflow.evaluate.protocols import EvalProtocol, Problem, Prompt, prompt_text
from nibbleflow.evaluate.rows import questions_digest
from nibbleflow.files.tables import read_text
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.inputs import local_file

OTHER_TEXT = Path(__file__).with_name("other_text.txt")  # model-written; shares nothing with calibration
HELD_OUT_TEXT = Path(__file__).with_name("held_out_text.txt")  # model-written too
SGLANG_NUM_SHOTS = 5
SGLANG_NUM_QUESTIONS = 200


@dataclass(frozen=True)
class EvalTask:
    """The questions, shots and fidelity texts of an evaluation, and how they are put to a model."""

    name: str
    shots: list[Problem]
    problems: list[Problem]
    protocol: EvalProtocol = field(default_factory=EvalProtocol)
    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS
    texts: dict[str, list[str]] = field(default_factory=dict)  # on which fidelity is measured, by kind
    warnings: list[str] = field(default_factory=list)  # about the data set
    is_fidelity_only: bool = False
    is_gsm8k: bool = field(default=False, compare=False)  # by its name or as a copy, whole or in part

    def prompts(self) -> list[Prompt]:
        """Build the prompt of each question."""
        return [self.protocol.prompt(self.shots, problem) for problem in self.problems]

    def for_fidelity(self, texts: dict[str, list[str]]) -> "EvalTask":
        """Return a task that only reads `texts`. An evaluation needs an answer, so one token is asked for."""
        return replace(
            self,
            problems=self.problems[:1],
            max_new_tokens=1,
            texts=texts,
            warnings=[],
            is_fidelity_only=True,
        )

    @property
    def identity(self) -> str:
        """A hash that is equal exactly when the prompts and the right answers are."""
        digest = hashlib.sha256()
        for prompt, problem in zip(self.prompts(), self.problems, strict=True):
            digest.update(f"{prompt_text(prompt)}\0{self.protocol.expected_answer(problem)}\0".encode())
        return digest.hexdigest()[:16]

    @property
    def conditions(self) -> dict[str, object]:
        """The conditions that an evaluation of this task will have."""
        return task_conditions(self.identity, self.max_new_tokens, self.protocol)


def task_conditions(identity: str, max_new_tokens: int, protocol: EvalProtocol) -> dict[str, object]:
    """Return what two evaluations must share to be compared."""
    return {"protocol": str(protocol), "token limit": max_new_tokens, "questions and shots": identity}


def load_task(options: TaskOptions, hub: HubOptions) -> EvalTask:
    """Read the questions, shots and fidelity texts, and fill in the protocol's defaults."""
    protocol = _build_protocol(options)
    as_sglang = protocol.name == "sglang"
    shots, problems, warnings = load_problems(
        options.dataset, options.shots, options.num_shots, hub, as_sglang, _default_num_shots(protocol)
    )
    num_questions = options.num_questions or (SGLANG_NUM_QUESTIONS if as_sglang else None)
    selected = problems[:num_questions]
    default_max_new_tokens = THINKING_MAX_NEW_TOKENS if options.thinking else DEFAULT_MAX_NEW_TOKENS
    return EvalTask(
        name=Path(options.dataset).name,
        shots=shots,
        problems=selected,
        protocol=protocol,
        max_new_tokens=options.max_new_tokens or default_max_new_tokens,
        texts=_fidelity_texts(options, problems, len(selected)),
        warnings=warnings,
        is_gsm8k=options.dataset in HUB_DATASETS or questions_digest(problems) == GSM8K_TEST_DIGEST,
    )


def held_out_task() -> EvalTask:
    """Return the task on which a release chooses its FP8 share. The gate and calibration see none of it."""
    passages = _read_passages(HELD_OUT_TEXT)
    task = EvalTask("held-out text", [], [Problem("What is 1 + 1?", "2", Fraction(2))])
    return task.for_fidelity({"held-out text": passages})


def _read_passages(path: Path) -> list[str]:
    parts = re.split(r"\n[ \t]*\n", read_text(path))
    return list(dict.fromkeys(part.strip() for part in parts if part.strip()))


def _build_protocol(options: TaskOptions) -> EvalProtocol:
    name = options.protocol or ("completion" if options.thinking is None else "chat")
    if not options.temperature:
        return EvalProtocol(name=name, thinking=options.thinking)
    return EvalProtocol(
        name=name,
        thinking=options.thinking,
        temperature=options.temperature,
        top_p=options.top_p,
        top_k=options.top_k or -1,
        seed=options.seed,
        trials=options.trials,
    )


def _default_num_shots(protocol: EvalProtocol) -> int:
    if protocol.name == "sglang":
        return SGLANG_NUM_SHOTS
    return 0 if protocol.thinking else DEFAULT_NUM_SHOTS


def _fidelity_texts(
    options: TaskOptions, problems: list[Problem], num_questions: int
) -> dict[str, list[str]]:
    """Choose the texts on which KL is measured: solved questions, and passages of other text."""
    count = options.fidelity_texts
    if count is None:
        count = max(2, min(DEFAULT_FIDELITY_TEXTS, num_questions))
    if not count:
        return {}
    with local_file(options.other_text or OTHER_TEXT) as path:
        passages = _read_passages(path)
    if len(passages) < 2:
        raise NibbleflowError(f"{path} needs at least 2 different passages, with a blank line between them.")
    solved = [f"Question: {problem.question}\nAnswer: {problem.solution}" for problem in problems[:count]]
    return {"questions": solved, "other text": passages[:count]}
