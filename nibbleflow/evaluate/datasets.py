"""Questions and shots, from the hub, a file or the built-in generator."""

import hashlib
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from fractions import Fraction
from itertools import islice
from pathlib import Path

from nibbleflow.checkpoint.hub import HubOptions, HubRepository
from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.evaluate import word_problems
from nibbleflow.evaluate.scoring import gold_answer
from nibbleflow.records import Record, read_records

HUB_SETS = {"gsm8k": "openai/gsm8k", "gsm8k-platinum": "madrylab/gsm8k-platinum"}
SHOTS_SET = HUB_SETS["gsm8k"]
GENERATED_QUESTIONS, GENERATED_SHOTS = 1000, 50


@dataclass(frozen=True)
class Problem:
    question: str
    solution: str
    answer: Fraction


@dataclass(frozen=True)
class Exam:
    name: str
    shots: list[Problem]
    problems: list[Problem]

    def prompts(self) -> list[str]:
        worked = "".join(f"Question: {shot.question}\nAnswer: {shot.solution}\n\n" for shot in self.shots)
        return [f"{worked}Question: {problem.question}\nAnswer:" for problem in self.problems]

    @property
    def identity(self) -> str:
        """Equal exactly when prompts and right answers are."""
        digest = hashlib.sha256()
        for prompt, problem in zip(self.prompts(), self.problems, strict=True):
            digest.update(f"{prompt}\0{problem.answer}\0".encode())
        return digest.hexdigest()[:16]


def load_exam(
    dataset: str, shots: str | None, num_shots: int, num_questions: int | None, hub: HubOptions
) -> Exam:
    """A question that is also a shot is not asked."""
    if num_shots < 0 or (num_questions is not None and num_questions < 1):
        raise UsageError(
            "The number of shots cannot be negative, and the number of questions must be positive."
        )
    hub, generated = replace(hub, revision=None), []  # a revision is the model's
    if dataset == word_problems.NAME:
        pairs = islice(word_problems.word_problems(), GENERATED_SHOTS + GENERATED_QUESTIONS)
        generated = [_problem(Record(dataset, {"question": q, "answer": a})) for q, a in pairs]
        problems = list(dict.fromkeys(generated[GENERATED_SHOTS:]))
    elif dataset in HUB_SETS:
        problems = _from_hub(
            HUB_SETS[dataset], "test", hub, "Give the questions as a file with --dataset FILE."
        )
    elif Path(dataset).expanduser().exists():
        problems = _from_file(Path(dataset).expanduser())
    else:
        names = ", ".join([*HUB_SETS, word_problems.NAME])
        raise NibbleflowError(f"The data set {dataset!r} is neither a file nor one of {names}.")

    if not num_shots:
        examples = []
    elif shots:
        examples = _from_file(Path(shots).expanduser())
    else:
        remedy = "Shots come from its train split; give others with --shots FILE, or none with --num-shots 0."
        examples = generated[:GENERATED_SHOTS] or _from_hub(SHOTS_SET, "train", hub, remedy)
    if len(examples) < num_shots:
        raise NibbleflowError(f"{num_shots} shots were asked for, but there are only {len(examples)}.")
    shown = {shot.question for shot in examples[:num_shots]}
    if not (problems := [problem for problem in problems if problem.question not in shown]):
        raise NibbleflowError(f"Every question of {dataset} is also a shot. Use fewer shots or other ones.")
    return Exam(Path(dataset).name, examples[:num_shots], problems[:num_questions])


def _from_hub(repo_id: str, split: str, hub: HubOptions, remedy: str) -> list[Problem]:
    try:
        repository = HubRepository(repo_id, hub, "dataset")
        if not (
            names := sorted(name for name in repository.files if fnmatch(name, f"main/{split}*.parquet"))
        ):
            raise NibbleflowError(f"{repo_id} has no main/{split}*.parquet.")
        repository.ensure(names)
    except NibbleflowError as error:
        error.add_note(remedy)
        raise
    return [problem for name in names for problem in _from_file(repository.folder / name)]


def _from_file(path: Path) -> list[Problem]:
    return [_problem(record) for record in read_records(path)]


def _problem(record: Record) -> Problem:
    question, solution = record.fields.get("question"), record.fields.get("answer")
    if not isinstance(question, str) or not question.strip() or solution in (None, ""):
        found = (
            ", ".join(name for name, value in record.fields.items() if value not in (None, "")) or "nothing"
        )
        raise NibbleflowError(f"{record.place}: needs a `question` and an `answer`, but has {found}.")
    solution = str(solution).strip()
    if (answer := gold_answer(solution)) is None:
        raise NibbleflowError(
            f"{record.place}: the answer must be one number such as 1,234.5, or end in `#### NUMBER`; "
            f"it is {solution[-60:]!r}."
        )
    return Problem(question.strip(), solution, answer)
