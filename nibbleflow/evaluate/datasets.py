"""Loads questions and shots from the hub, a file or the built-in generator."""

from dataclasses import replace
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate import word_problems
from nibbleflow.evaluate.options import NAMED_SETS
from nibbleflow.evaluate.protocols import Problem
from nibbleflow.evaluate.rows import distinct_problems, parse_problem, question_key, unread_column_warnings
from nibbleflow.files.hub import HubRepository
from nibbleflow.files.tables import TableRow, read_table
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.inputs import local_file
from nibbleflow.registry.locate import is_bucket

HUB_DATASETS = {"gsm8k": "openai/gsm8k", "gsm8k-platinum": "madrylab/gsm8k-platinum"}
GSM8K_TEST_DIGEST = "6b09f9e30502e4ee"
GSM8K_TRAIN_DIGEST = "0f94c9d6f7cab0bb"
GENERATED_QUESTIONS = 1000
GENERATED_SHOTS = 50


class ProblemSet(NamedTuple):
    """The shots and questions of a data set, with a sentence for each thing that was left out."""

    shots: list[Problem]
    problems: list[Problem]
    warnings: list[str]


def load_problems(
    dataset: str,
    shots_file: str | None,
    num_shots: int | None,
    hub: HubOptions,
    as_sglang: bool = False,
    default_num_shots: int = 0,
) -> ProblemSet:
    """Load the shots and the questions. A question that is also a shot, or a repetition, is left out.

    `as_sglang` follows SGLang's benchmark instead: the shots default to the first questions, which are
    still asked, and no text is stripped.
    """
    hub = replace(hub, revision=None)  # a revision is the model's
    question_rows = _question_rows(dataset, hub)
    problems = distinct_problems(question_rows, verbatim=as_sglang)
    warnings = list(unread_column_warnings(question_rows))
    if num_repeats := len(question_rows) - len(problems):
        warnings.append(
            f"{num_repeats:,} of the {len(question_rows):,} rows repeat an earlier question, "
            "and each question counts once."
        )

    if any(problem.choices for problem in problems):
        if as_sglang:
            raise NibbleflowError(
                f"{dataset} is multiple choice, and the sglang protocol reads only numbers."
            )
        if not shots_file:
            if num_shots:
                raise NibbleflowError(
                    f"{dataset} is multiple choice, so its shots must come from --shots FILE."
                )
            num_shots = 0
    if num_shots is None:
        num_shots = default_num_shots

    if not num_shots:
        shot_rows = []
    elif shots_file:
        shot_rows = file_rows(shots_file)
    elif as_sglang:
        shot_rows = question_rows
    else:
        shot_rows = _default_shot_rows(dataset, hub)
    shots = [parse_problem(row, verbatim=as_sglang) for row in shot_rows[:num_shots]]
    if len(shots) < num_shots:
        raise NibbleflowError(f"{num_shots} shots were asked for, but there are only {len(shots)}.")

    if not as_sglang:
        shot_questions = {question_key(shot.question) for shot in shots}
        problems = [problem for problem in problems if question_key(problem.question) not in shot_questions]
    if not problems:
        raise NibbleflowError(f"Every question of {dataset} is also a shot. Use fewer shots or other ones.")
    return ProblemSet(shots, problems, warnings)


def _question_rows(dataset: str, hub: HubOptions) -> list[TableRow]:
    if dataset == word_problems.NAME:
        rows = _generated_rows(GENERATED_SHOTS, GENERATED_SHOTS + GENERATED_QUESTIONS)
        unique_rows = {row.fields["question"]: row for row in rows}
        return list(unique_rows.values())
    if dataset in HUB_DATASETS:
        remedy = "Give the questions as a file with --dataset FILE."
        return _from_hub(HUB_DATASETS[dataset], "test", hub, remedy)
    if is_bucket(dataset) or Path(dataset).expanduser().exists():
        return file_rows(dataset)
    names = ", ".join(NAMED_SETS)
    raise NibbleflowError(f"The data set {dataset!r} is neither a file nor one of {names}.")


def _default_shot_rows(dataset: str, hub: HubOptions) -> list[TableRow]:
    if dataset == word_problems.NAME:
        return _generated_rows(0, GENERATED_SHOTS)
    remedy = "Shots come from its train split; give others with --shots FILE, or none with --num-shots 0."
    return gsm8k_train_rows(hub, remedy)


def gsm8k_train_rows(hub: HubOptions, remedy: str) -> list[TableRow]:
    """Download GSM8K's train split. `remedy` is added to an error from the download."""
    return _from_hub(HUB_DATASETS["gsm8k"], "train", replace(hub, revision=None), remedy)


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


def file_rows(location: str) -> list[TableRow]:
    """Read a local or s3:// table."""
    with local_file(location) as path:
        return read_table(path)
