"""Loads questions and shots from the hub, a file or the built-in generator."""

import logging
from dataclasses import replace
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate import word_problems
from nibbleflow.evaluate.options import DEFAULT_NUM_SHOTS, NAMED_SETS, QuestionOptions
from nibbleflow.evaluate.problem import Problem
from nibbleflow.evaluate.rows import (
    distinct_problems,
    in_fixed_random_order,
    question_key,
    read_problem,
    unread_column_warnings,
)
from nibbleflow.evaluate.scorers.choice import ChoiceScorer
from nibbleflow.evaluate.scorers.interface import Scorer
from nibbleflow.evaluate.scorers.number import NumberScorer, SglangScorer
from nibbleflow.evaluate.scorers.selection import select_scorer
from nibbleflow.files.hub import HubRepository
from nibbleflow.files.tables import TableRow, read_table
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.inputs import local_file
from nibbleflow.registry.locate import is_bucket

log = logging.getLogger(__name__)


class HubSplit(NamedTuple):
    """A split of a data set on the hub."""

    repo_id: str
    stem: str  # of the paths of its Parquet files


GSM8K_TRAIN_SPLIT = HubSplit("openai/gsm8k", "main/train")
GSM8K_SETS = {
    "gsm8k": HubSplit("openai/gsm8k", "main/test"),
    "gsm8k-platinum": HubSplit("madrylab/gsm8k-platinum", "main/test"),
}
CHOICE_SETS = {
    "mmlu": HubSplit("cais/mmlu", "all/test"),
    "mmlu-pro": HubSplit("TIGER-Lab/MMLU-Pro", "data/test"),
    "arc-easy": HubSplit("allenai/ai2_arc", "ARC-Easy/test"),
    "arc-challenge": HubSplit("allenai/ai2_arc", "ARC-Challenge/test"),
}
GSM8K_TEST_DIGEST = "6b09f9e30502e4ee"
GSM8K_TRAIN_DIGEST = "0f94c9d6f7cab0bb"
GENERATED_QUESTIONS = 1000
GENERATED_SHOTS = 50
SGLANG_NUM_SHOTS = 5


class ProblemSet(NamedTuple):
    """The shots, questions and scorer of a data set, with a sentence for each thing that may mislead."""

    shots: list[Problem]
    problems: list[Problem]
    scorer: Scorer
    warnings: list[str]


def load_problems(options: QuestionOptions, hub: HubOptions) -> ProblemSet:
    """Load the shots and the questions. A question that is also a shot, or a repetition, is left out.

    The sglang protocol follows SGLang's benchmark instead: the shots default to the first questions, which
    are still asked, and no text is stripped.
    """
    hub = replace(hub, revision=None)  # a revision is the model's
    dataset = options.dataset
    as_sglang = options.protocol == "sglang"
    rows = _question_rows(dataset, hub)
    problems = [read_problem(row, verbatim=as_sglang) for row in rows]
    scorer = select_scorer(options.scorer, problems, Path(dataset).name)
    if as_sglang:
        if not isinstance(scorer, NumberScorer):
            raise NibbleflowError(f"The sglang protocol reads only numbers, which {dataset} does not have.")
        scorer = SglangScorer()
    problems = list(map(scorer.with_gold, problems))
    warnings = [*unread_column_warnings(rows), *scorer.doubts(problems)]
    # Nobody can mend a public set, and these are sorted by subject.
    problems = distinct_problems(problems, keep_first_answer=dataset in CHOICE_SETS)
    if dataset in CHOICE_SETS:
        problems = in_fixed_random_order(problems)
    if num_repeats := len(rows) - len(problems):
        warnings.append(
            f"{num_repeats:,} of the {len(rows):,} rows repeat an earlier question, "
            "and each question counts once."
        )

    shots = _load_shots(options, hub, scorer, rows, is_chat=any(problem.is_chat for problem in problems))
    if not as_sglang:
        shot_questions = {question_key(shot.question) for shot in shots}
        problems = [problem for problem in problems if question_key(problem.question) not in shot_questions]
    if not problems:
        raise NibbleflowError(f"Every question of {dataset} is also a shot. Use fewer shots or other ones.")
    return ProblemSet(shots, problems, scorer, warnings)


def _load_shots(
    options: QuestionOptions, hub: HubOptions, scorer: Scorer, question_rows: list[TableRow], is_chat: bool
) -> list[Problem]:
    """Take shots from the user's file. Only numeric questions can borrow others."""
    as_sglang = options.protocol == "sglang"
    can_borrow = isinstance(scorer, NumberScorer)
    num_shots = options.num_shots
    if num_shots is None:
        has_shots = options.shots or (can_borrow and not is_chat)
        num_shots = SGLANG_NUM_SHOTS if as_sglang else DEFAULT_NUM_SHOTS
        if options.thinking or not has_shots:
            num_shots = 0
    if not num_shots:
        return []
    if options.shots:
        rows = file_rows(options.shots)
    elif not can_borrow:
        raise NibbleflowError(
            f"The answers of {options.dataset} are not numbers, so its shots must come from --shots FILE."
        )
    elif as_sglang:
        rows = question_rows
    else:
        rows = _default_shot_rows(options.dataset, hub)
    if len(rows) < (options.num_shots or 0):
        raise NibbleflowError(f"{num_shots} shots were asked for, but there are only {len(rows)}.")
    # Only a whole file shows how its choices are numbered.
    rows = rows if isinstance(scorer, ChoiceScorer) else rows[:num_shots]
    examples = [scorer.with_gold(read_problem(row, verbatim=as_sglang)) for row in rows]
    for doubt in scorer.doubts(examples):
        log.warning("In the shots: %s", doubt)
    shots = examples[:num_shots]
    for shot in shots:
        if not shot.solution:
            raise shot.refusal("a shot needs an `answer` to show.")
        if any(turn.role != "system" for turn in shot.context):
            raise shot.refusal("a shot must be one question and its answer, with no earlier turns.")
    return shots


def _question_rows(dataset: str, hub: HubOptions) -> list[TableRow]:
    if dataset == word_problems.NAME:
        rows = _generated_rows(GENERATED_SHOTS, GENERATED_SHOTS + GENERATED_QUESTIONS)
        unique_rows = {row.fields["question"]: row for row in rows}
        return list(unique_rows.values())
    if split := (GSM8K_SETS | CHOICE_SETS).get(dataset):
        return _from_hub(split, hub, "Give the questions as a file with --dataset FILE.")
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
    return _from_hub(GSM8K_TRAIN_SPLIT, replace(hub, revision=None), remedy)


def _generated_rows(start: int, stop: int) -> list[TableRow]:
    pairs = islice(word_problems.word_problems(), start, stop)
    return [
        TableRow(word_problems.NAME, {"question": question, "answer": answer}) for question, answer in pairs
    ]


def _from_hub(split: HubSplit, hub: HubOptions, remedy: str) -> list[TableRow]:
    """Download and read one split. `remedy` is added to an error from the download."""
    pattern = f"{split.stem}*.parquet"
    try:
        repository = HubRepository(split.repo_id, hub, "dataset")
        names = sorted(name for name in repository.files if fnmatch(name, pattern))
        if not names:
            raise NibbleflowError(f"{split.repo_id} has no {pattern}.")
        repository.ensure(names)
    except NibbleflowError as error:
        error.add_note(remedy)
        raise
    return [row for name in names for row in read_table(repository.folder / name)]


def file_rows(location: str) -> list[TableRow]:
    """Read a local or s3:// table."""
    with local_file(location) as path:
        return read_table(path)
