"""The evaluation task: everything that decides an evaluation, except the model."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, Protocol

from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.evaluate.datasets import GSM8K_SETS, GSM8K_TEST_DIGEST, load_problems
from nibbleflow.evaluate.fidelity import MAX_TEXT_BYTES, QUESTIONS
from nibbleflow.evaluate.options import (
    DEFAULT_FIDELITY_TEXTS,
    DEFAULT_MAX_NEW_TOKENS,
    DEFAULT_REPLIES_READ,
    NO_LABELS,
    THINKING_MAX_NEW_TOKENS,
    ProtocolName,
    QuestionOptions,
    TaskOptions,
)
from nibbleflow.evaluate.problem import Problem
from nibbleflow.evaluate.protocols import STOP_STRINGS, EvalProtocol, Prompt, prompt_digest, prompt_text
from nibbleflow.evaluate.rows import questions_digest
from nibbleflow.evaluate.scorers.interface import Scorer
from nibbleflow.evaluate.scorers.no_labels import NoLabels
from nibbleflow.evaluate.scorers.number import NumberScorer
from nibbleflow.files.tables import read_text
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.inputs import local_file

OTHER_TEXT = Path(__file__).with_name("other_text.txt")  # model-written; shares nothing with calibration
HELD_OUT_TEXT = Path(__file__).with_name("held_out_text.txt")  # model-written too
SGLANG_NUM_QUESTIONS = 200
CLASSIC_SCORERS = (None, "number", "choice")  # which a task's prompts and answers imply


class Answered(Protocol):
    """What a task needs of a reference's evaluation."""

    @property
    def suites(self) -> Mapping[str, "Answered"]:
        """The evaluations of its suites, by name."""

    def first_outputs(self) -> dict[str, str]:
        """Return the output of each prompt's first trial, by the prompt's hash."""


@dataclass(frozen=True)
class EvalTask:
    """The questions, shots and fidelity texts of an evaluation, and how they are put to a model."""

    name: str
    shots: list[Problem]
    problems: list[Problem]
    protocol: EvalProtocol = field(default_factory=EvalProtocol)
    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS
    scorer: Scorer = field(default_factory=NumberScorer)
    system: str | None = None
    texts: dict[str, list[str]] = field(default_factory=dict)  # on which fidelity is measured, by kind
    num_replies_read: int = 0  # without labels, fidelity is also measured on the first prompts' replies
    replies: dict[str, str] = field(default_factory=dict)  # a reference's, by prompt; else the model's own
    suites: dict[str, "EvalTask"] = field(default_factory=dict)  # that are asked too, by name
    warnings: list[str] = field(default_factory=list)  # about the data set
    is_fidelity_only: bool = False
    is_gsm8k: bool = field(default=False, compare=False)  # by its name or as a copy, whole or in part

    @property
    def has_labels(self) -> bool:
        """Whether the questions have right answers."""
        return not isinstance(self.scorer, NoLabels)

    @property
    def with_suites(self) -> list["EvalTask"]:
        """This task, and each of its suites."""
        return [self, *self.suites.values()]

    @property
    def stop_strings(self) -> list[str]:
        """The texts that end a reply. A prompt that is sent bare is followed by no next question."""
        return STOP_STRINGS[self.protocol.name] if self.has_labels or self.shots else []

    def prompts(self) -> list[Prompt]:
        """Build the prompt of each question."""
        return [
            self.protocol.prompt(self.shots, problem, self.scorer, self.system) for problem in self.problems
        ]

    def exchanges(self, replies: Mapping[str, str]) -> list[tuple[Prompt, str]]:
        """Pair each prompt whose reply is to be read with that reply. `replies` is keyed by their hashes."""
        prompts = self.prompts()[: self.num_replies_read] if self.num_replies_read else []
        return [
            (prompt, replies[digest]) for prompt in prompts if (digest := prompt_digest(prompt)) in replies
        ]

    def describe(self) -> str:
        """Describe the questions, shots, protocol and scorer in one line."""
        asked = describe_task(self.name, len(self.shots), self.protocol, self.scorer.name)
        if self.system:
            asked += ", with a system prompt"
        return f"{len(self.problems):,} questions of {asked}"

    @property
    def scorer_fields(self) -> dict[str, Any]:
        """The fields by which an evaluation names the scorer that marked it."""
        return {"scorer": self.scorer.name, "scorer_code": self.scorer.code_identity}

    def without_fidelity(self) -> "EvalTask":
        """Return a task that only asks the questions, without any suite."""
        return replace(self, texts={}, num_replies_read=0, replies={}, suites={})

    def for_fidelity(self, texts: dict[str, list[str]]) -> "EvalTask":
        """Return a task that only reads `texts`, and a reference's replies if it has them.

        An evaluation needs an answer, so one token is asked for of each prompt whose reply is read.
        """
        return replace(
            self,
            problems=self.problems[: len(self.replies) or 1],
            max_new_tokens=1,
            texts=texts,
            num_replies_read=len(self.replies),
            suites={},
            warnings=[],
            is_fidelity_only=True,
        )

    def reading_replies_of(self, reference: Answered) -> "EvalTask":
        """Return the task for a model that is compared with `reference`, whose replies it must read."""
        suites = {
            name: suite.reading_replies_of(reference.suites[name]) if name in reference.suites else suite
            for name, suite in self.suites.items()
        }
        if not self.num_replies_read:
            return replace(self, suites=suites)
        outputs = reference.first_outputs()
        digests = map(prompt_digest, self.prompts()[: self.num_replies_read])
        replies = {digest: outputs[digest] for digest in digests if digest in outputs}
        return replace(self, replies=replies, suites=suites)

    @property
    def identity(self) -> str:
        """A hash that is equal exactly when the prompts and the right answers are."""
        digest = hashlib.sha256()
        for prompt, problem in zip(self.prompts(), self.problems, strict=True):
            digest.update(f"{prompt_text(prompt)}\0{problem.answer}\0".encode())
        return digest.hexdigest()[:16]

    @property
    def conditions(self) -> dict[str, object]:
        """The conditions that an evaluation of this task will have."""
        suites = {name: suite.conditions for name, suite in self.suites.items()}
        scorer = (self.scorer.name, self.scorer.code_identity)
        return task_conditions(self.identity, self.max_new_tokens, self.protocol, scorer, suites)

    @property
    def reuse_conditions(self) -> list[object]:
        """All of the task that decides an evaluation's content, which is more than a comparison needs."""
        parts: list[object] = [self.conditions, self.texts, self.num_replies_read, self.replies]
        parts += [self.name, self.warnings]
        if self.scorer.code_identity:  # a user's function may read any column
            parts.append([repr(problem.row.fields) for problem in self.problems])
        return parts + [suite.reuse_conditions for suite in self.suites.values()]


def task_conditions(
    identity: str,
    max_new_tokens: int,
    protocol: EvalProtocol,
    scorer: tuple[str | None, str | None],
    suites: Mapping[str, Mapping[str, object]],
) -> dict[str, object]:
    """Return what two evaluations must share to be compared. Stored nights are keyed by it.

    `scorer` is its name, and the hash of its code if it is a user's.
    """
    scorer_name, scorer_code = scorer
    conditions: dict[str, object] = {} if scorer_name in CLASSIC_SCORERS else {"scorer": scorer_name}
    if scorer_code:
        conditions["the scorer's code"] = scorer_code
    conditions |= {"protocol": str(protocol), "token limit": max_new_tokens, "questions and shots": identity}
    for name, suite in suites.items():
        conditions |= {f"{condition} of the suite {name}": value for condition, value in suite.items()}
    return conditions


def describe_task(name: str, num_shots: int, protocol: EvalProtocol, scorer: str | None) -> str:
    """Describe a data set, and how it is asked and scored, in one line."""
    text = f"{name}, {num_shots} shots, {protocol}"
    if scorer == NO_LABELS:
        return f"{text}, no labels"
    return f"{text}, scorer {scorer}" if scorer else text


def load_task(options: TaskOptions, hub: HubOptions) -> EvalTask:
    """Read the questions, shots, fidelity texts and suites, and fill in the protocol's defaults."""
    task = _load_questions(options, hub)
    if not task.has_labels and options.fidelity_texts == 0:
        raise UsageError(f"{task.name} has no labels, so it is judged by KL. Leave out --fidelity-texts 0.")
    selected = _selected(task, options, options.fidelity_texts)
    suites = {
        suite.title: _selected(_load_questions(suite, hub), suite, options.fidelity_texts)
        for suite in options.suites
        if not suite.source_log
    }
    return replace(selected, texts=_fidelity_texts(options, task, len(selected.problems)), suites=suites)


def _load_questions(options: QuestionOptions, hub: HubOptions) -> EvalTask:
    shots, problems, scorer, warnings = load_problems(options, hub)
    is_plain = not options.system and not any(problem.is_chat or problem.context for problem in problems)
    is_completion = is_plain and scorer.has_question_frame and options.thinking is None
    default_max_new_tokens = THINKING_MAX_NEW_TOKENS if options.thinking else DEFAULT_MAX_NEW_TOKENS
    is_gsm8k = options.dataset in GSM8K_SETS or questions_digest(problems) == GSM8K_TEST_DIGEST
    return EvalTask(
        name=Path(options.dataset).name,
        shots=shots,
        problems=problems,
        protocol=_build_protocol(options, options.protocol or ("completion" if is_completion else "chat")),
        max_new_tokens=options.max_new_tokens or default_max_new_tokens,
        scorer=scorer,
        system=options.system,
        warnings=warnings,
        is_gsm8k=is_gsm8k and isinstance(scorer, NumberScorer),
    )


def _selected(task: EvalTask, options: QuestionOptions, fidelity_texts: int | None) -> EvalTask:
    """Keep the questions that are to be asked, and say how many of their replies are read."""
    num_questions = options.num_questions or (SGLANG_NUM_QUESTIONS if options.protocol == "sglang" else None)
    task = replace(task, problems=task.problems[:num_questions])
    task.prompts()  # raises if a row does not suit the protocol
    if task.has_labels:
        return task
    if len(task.problems) < 2:
        raise NibbleflowError(
            f"{task.name} has no labels, and an interval needs at least 2 different prompts."
        )
    return replace(task, num_replies_read=min(fidelity_texts or DEFAULT_REPLIES_READ, len(task.problems)))


def held_out_task() -> EvalTask:
    """Return the task on which a release chooses its FP8 share. The gate and calibration see none of it."""
    passages = _read_passages(HELD_OUT_TEXT)
    task = EvalTask("held-out text", [], [Problem("What is 1 + 1?", "2", Fraction(2))])
    return task.for_fidelity({"held-out text": passages})


def _read_passages(path: Path) -> list[str]:
    parts = re.split(r"\n[ \t]*\n", read_text(path))
    return list(dict.fromkeys(part.strip() for part in parts if part.strip()))


def _build_protocol(options: QuestionOptions, name: ProtocolName) -> EvalProtocol:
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


def _fidelity_texts(options: TaskOptions, task: EvalTask, num_questions: int) -> dict[str, list[str]]:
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
    if not task.has_labels:
        return {"other text": passages[:count]}
    solved = [
        f"Question: {problem.question}\nAnswer: {problem.solution}" for problem in task.problems[:count]
    ]
    if len({text.encode()[:MAX_TEXT_BYTES] for text in solved}) < len(solved):  # they share long instructions
        solved = [text.encode()[-MAX_TEXT_BYTES:].decode(errors="ignore") for text in solved]
    return {QUESTIONS: solved, "other text": passages[:count]}
