"""Questions and shots, from the hub, a file or the built-in generator."""

import re
from dataclasses import replace
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate import word_problems
from nibbleflow.evaluate.options import NAMED_SETS
from nibbleflow.evaluate.protocols import Problem
from nibbleflow.evaluate.scoring import gold_answer
from nibbleflow.files.hub import HubRepository
from nibbleflow.files.tables import TableRow, read_table
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.inputs import local_file
from nibbleflow.registry.locate import is_bucket

HUB_SETS = {"gsm8k": "openai/gsm8k", "gsm8k-platinum": "madrylab/gsm8k-platinum"}
SHOTS_SET = HUB_SETS["gsm8k"]
GENERATED_QUESTIONS = 1000
GENERATED_SHOTS = 50


def load_problems(
    dataset: str, shots: str | None, num_shots: int, hub: HubOptions, as_sglang: bool = False
) -> tuple[list[Problem], list[Problem]]:
    """The shots and the questions. A question that is also a shot is not asked, except `as_sglang`."""
    hub, generated = replace(hub, revision=None), []  # a revision is the model's
    if dataset == word_problems.NAME:
        pairs = islice(word_problems.word_problems(), GENERATED_SHOTS + GENERATED_QUESTIONS)
        generated = [
            TableRow(dataset, {"question": question, "answer": answer}) for question, answer in pairs
        ]
        rows = list({row.fields["question"]: row for row in generated[GENERATED_SHOTS:]}.values())
    elif dataset in HUB_SETS:
        rows = _from_hub(HUB_SETS[dataset], "test", hub, "Give the questions as a file with --dataset FILE.")
    elif is_bucket(dataset) or Path(dataset).expanduser().exists():
        rows = _from_file(dataset)
    else:
        names = ", ".join(NAMED_SETS)
        raise NibbleflowError(f"The data set {dataset!r} is neither a file nor one of {names}.")
    problems = [_problem(row, as_sglang) for row in rows]

    if not num_shots:
        rows = []
    elif shots:
        rows = _from_file(shots)
    elif not as_sglang:
        remedy = "Shots come from its train split; give others with --shots FILE, or none with --num-shots 0."
        rows = generated[:GENERATED_SHOTS] or _from_hub(SHOTS_SET, "train", hub, remedy)
    if len(examples := [_problem(row, as_sglang) for row in rows[:num_shots]]) < num_shots:
        raise NibbleflowError(f"{num_shots} shots were asked for, but there are only {len(examples)}.")
    shown = set() if as_sglang else {shot.question for shot in examples}
    if not (problems := [problem for problem in problems if problem.question not in shown]):
        raise NibbleflowError(f"Every question of {dataset} is also a shot. Use fewer shots or other ones.")
    return examples, problems


def _from_hub(repo_id: str, split: str, hub: HubOptions, remedy: str) -> list[TableRow]:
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
    return [row for name in names for row in read_table(repository.folder / name)]


def _from_file(where: str) -> list[TableRow]:
    with local_file(where) as path:
        return read_table(path)


def _problem(record: TableRow, verbatim: bool) -> Problem:
    question = record.fields.get("question")
    solution = record.fields.get("answer")
    if not isinstance(question, str) or not question.strip() or solution in (None, ""):
        found = (
            ", ".join(name for name, value in record.fields.items() if value not in (None, "")) or "nothing"
        )
        raise NibbleflowError(f"{record.place}: needs a `question` and an `answer`, but has {found}.")
    solution = str(solution)
    if re.search("[\ud800-\udfff]", question + solution):
        raise NibbleflowError(f"{record.place}: holds half of a surrogate pair, which is not valid Unicode.")
    if (answer := gold_answer(solution.strip())) is None:
        raise NibbleflowError(
            f"{record.place}: the answer must be one number such as 1,234.5, or end in `#### NUMBER`; "
            f"it is {solution[-60:]!r}."
        )
    return (
        Problem(question, solution, answer)
        if verbatim
        else Problem(question.strip(), solution.strip(), answer)
    )
