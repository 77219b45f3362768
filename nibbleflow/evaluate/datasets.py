"""Loads questions and shots from the hub, a file or the built-in generator."""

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

HUB_DATASETS = {"gsm8k": "openai/gsm8k", "gsm8k-platinum": "madrylab/gsm8k-platinum"}
DEFAULT_SHOTS_REPO = HUB_DATASETS["gsm8k"]
GENERATED_QUESTIONS = 1000
GENERATED_SHOTS = 50


def load_problems(
    dataset: str, shots_file: str | None, num_shots: int, hub: HubOptions, as_sglang: bool = False
) -> tuple[list[Problem], list[Problem]]:
    """Return the shots and the questions. A question that is also a shot is left out.

    `as_sglang` follows SGLang's benchmark instead: the shots default to the first questions, which are
    still asked, and no text is stripped.
    """
    hub = replace(hub, revision=None)  # a revision is the model's
    question_rows = _question_rows(dataset, hub)
    problems = [_parse_problem(row, verbatim=as_sglang) for row in question_rows]

    if not num_shots:
        shot_rows = []
    elif shots_file:
        shot_rows = _from_file(shots_file)
    elif as_sglang:
        shot_rows = question_rows
    else:
        shot_rows = _default_shot_rows(dataset, hub)
    shots = [_parse_problem(row, verbatim=as_sglang) for row in shot_rows[:num_shots]]
    if len(shots) < num_shots:
        raise NibbleflowError(f"{num_shots} shots were asked for, but there are only {len(shots)}.")

    if not as_sglang:
        shot_questions = {shot.question for shot in shots}
        problems = [problem for problem in problems if problem.question not in shot_questions]
    if not problems:
        raise NibbleflowError(f"Every question of {dataset} is also a shot. Use fewer shots or other ones.")
    return shots, problems


def _question_rows(dataset: str, hub: HubOptions) -> list[TableRow]:
    if dataset == word_problems.NAME:
        rows = _generated_rows(GENERATED_SHOTS, GENERATED_SHOTS + GENERATED_QUESTIONS)
        unique_rows = {row.fields["question"]: row for row in rows}
        return list(unique_rows.values())
    if dataset in HUB_DATASETS:
        remedy = "Give the questions as a file with --dataset FILE."
        return _from_hub(HUB_DATASETS[dataset], "test", hub, remedy)
    if is_bucket(dataset) or Path(dataset).expanduser().exists():
        return _from_file(dataset)
    names = ", ".join(NAMED_SETS)
    raise NibbleflowError(f"The data set {dataset!r} is neither a file nor one of {names}.")


def _default_shot_rows(dataset: str, hub: HubOptions) -> list[TableRow]:
    if dataset == word_problems.NAME:
        return _generated_rows(0, GENERATED_SHOTS)
    remedy = "Shots come from its train split; give others with --shots FILE, or none with --num-shots 0."
    return _from_hub(DEFAULT_SHOTS_REPO, "train", hub, remedy)


def _generated_rows(start: int, stop: int) -> list[TableRow]:
    pairs = islice(word_problems.word_problems(), start, stop)
    return [
        TableRow(word_problems.NAME, {"question": question, "answer": answer}) for question, answer in pairs
    ]


def _from_hub(repo_id: str, split: str, hub: HubOptions, remedy: str) -> list[TableRow]:
    """Download and read one split. `remedy` is added to an error from the download."""
    pattern = f"main/{split}*.parquet"
    try:
        repository = HubRepository(repo_id, hub, "dataset")
        names = sorted(name for name in repository.files if fnmatch(name, pattern))
        if not names:
            raise NibbleflowError(f"{repo_id} has no {pattern}.")
        repository.ensure(names)
    except NibbleflowError as error:
        error.add_note(remedy)
        raise
    return [row for name in names for row in read_table(repository.folder / name)]


def _from_file(location: str) -> list[TableRow]:
    with local_file(location) as path:
        return read_table(path)


def _parse_problem(row: TableRow, verbatim: bool) -> Problem:
    """Validate a row and read its gold answer. Its texts are stripped unless `verbatim` is set."""
    question = row.fields.get("question")
    solution = row.fields.get("answer")
    if not isinstance(question, str) or not question.strip() or solution in (None, ""):
        filled_columns = [name for name, value in row.fields.items() if value not in (None, "")]
        columns = ", ".join(filled_columns) or "nothing"
        raise NibbleflowError(f"{row.location}: needs a `question` and an `answer`, but has {columns}.")
    solution = str(solution)
    if re.search("[\ud800-\udfff]", question + solution):
        raise NibbleflowError(f"{row.location}: holds half of a surrogate pair, which is not valid Unicode.")
    answer = gold_answer(solution.strip())
    if answer is None:
        raise NibbleflowError(
            f"{row.location}: the answer must be one number such as 1,234.5, or end in `#### NUMBER`; "
            f"it is {solution[-60:]!r}."
        )
    if verbatim:
        return Problem(question, solution, answer)
    return Problem(question.strip(), solution.strip(), answer)
