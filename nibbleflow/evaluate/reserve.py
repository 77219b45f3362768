"""The reserve: more questions, with which an inconclusive accuracy check goes on."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.evaluate.datasets import GSM8K_TRAIN_DIGEST, file_rows, gsm8k_train_rows
from nibbleflow.evaluate.options import AUTO_RESERVE, GSM8K_TRAIN, NO_RESERVE, ReserveOptions
from nibbleflow.evaluate.problem import Problem
from nibbleflow.evaluate.rows import (
    distinct_problems,
    in_fixed_random_order,
    question_key,
    questions_digest,
    read_problem,
    unread_column_warnings,
)
from nibbleflow.evaluate.sequential import Look, plan_looks
from nibbleflow.evaluate.task import EvalTask
from nibbleflow.options.common import HubOptions

log = logging.getLogger(__name__)
GSM8K_TRAIN_NAME = "GSM8K's train split"


@dataclass(frozen=True)
class Reserve:
    """The looks of one release, and the questions that each look after the first adds."""

    name: str
    looks: list[Look]
    tasks: list[EvalTask]


def load_reserve(
    options: ReserveOptions,
    task: EvalTask,
    hub: HubOptions,
    confidence: float,
    calibration_texts: Sequence[str],
    is_on_gpu: bool,
) -> Reserve | None:
    """Load the reserve, less the questions, shots and calibration text, or return None if there is none."""
    is_auto = options.reserve == AUTO_RESERVE
    # Whoever asks on a CPU, or for only some questions, has not asked for a run that is several times longer.
    is_wanted = (is_on_gpu and options.num_questions is None) or options.reserve_questions is not None
    is_suitable = task.is_gsm8k and task.protocol.name != "sglang"
    if is_auto and options.reserve_questions and not is_suitable:
        raise UsageError(
            f"--reserve-questions needs a reserve, and {task.name} has none. Give --reserve FILE."
        )
    if not task.has_labels and options.reserve not in (AUTO_RESERVE, NO_RESERVE):
        raise UsageError(f"A reserve is for the accuracy check, and {task.name} has no labels.")
    if options.reserve == NO_RESERVE or (is_auto and not (is_wanted and is_suitable)):
        return None
    name, problems = _read_problems(options, hub)
    if any(problem.choices for problem in problems) != any(problem.choices for problem in task.problems):
        raise NibbleflowError(f"Only one of {task.name} and its reserve, {name}, is multiple choice.")
    problems = distinct_problems(map(task.scorer.with_gold, problems))
    for doubt in (
        *unread_column_warnings([problem.row for problem in problems]),
        *task.scorer.doubts(problems),
    ):
        log.warning("In the reserve: %s", doubt)

    asked = {question_key(problem.text) for problem in (*task.problems, *task.shots)}
    calibration = question_key(" ".join(calibration_texts))
    unseen = [
        problem
        for problem in in_fixed_random_order(problems)
        if question_key(problem.text) not in asked and question_key(problem.question) not in calibration
    ][: options.reserve_questions]
    if not unseen:
        raise NibbleflowError(
            f"Every question of the reserve, {name}, is also asked, a shot or calibration text."
        )

    looks = plan_looks(len(task.problems), len(unseen), confidence)
    starts = [look.questions - len(task.problems) for look in looks]
    tasks = [
        replace(task.without_fidelity(), name=name, problems=unseen[start:stop], warnings=[])
        for start, stop in pairwise(starts)
    ]
    return Reserve(name, looks, tasks)


def _read_problems(options: ReserveOptions, hub: HubOptions) -> tuple[str, list[Problem]]:
    if options.reserve not in (AUTO_RESERVE, GSM8K_TRAIN):
        problems = list(map(read_problem, file_rows(options.reserve)))
        is_train = questions_digest(problems) == GSM8K_TRAIN_DIGEST
        return GSM8K_TRAIN_NAME if is_train else Path(options.reserve).name, problems
    if options.shots:  # a host without the hub has the split as its file of shots
        problems = list(map(read_problem, file_rows(options.shots)))
        if questions_digest(problems) == GSM8K_TRAIN_DIGEST:
            return GSM8K_TRAIN_NAME, problems
    remedy = "The reserve is its train split; give that as a file with --reserve FILE, or use --reserve none."
    return GSM8K_TRAIN_NAME, list(map(read_problem, gsm8k_train_rows(hub, remedy)))
