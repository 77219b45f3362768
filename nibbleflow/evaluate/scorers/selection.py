"""Finds the scorer that the user named, or the one that a file leaves no doubt about."""

import logging
import re

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.options import AUTO_SCORER
from nibbleflow.evaluate.problem import Problem
from nibbleflow.evaluate.rows import PROMPT_COLUMNS, filled_columns
from nibbleflow.evaluate.scorers.choice import ChoiceScorer
from nibbleflow.evaluate.scorers.exact import ExactScorer
from nibbleflow.evaluate.scorers.function import FunctionScorer
from nibbleflow.evaluate.scorers.interface import Scorer
from nibbleflow.evaluate.scorers.json_value import JsonScorer
from nibbleflow.evaluate.scorers.no_labels import NoLabels
from nibbleflow.evaluate.scorers.number import NumberScorer, gold_answer

log = logging.getLogger(__name__)
SCORERS = {
    scorer.name: scorer
    for scorer in (NumberScorer(), ChoiceScorer(), ExactScorer(), JsonScorer(), NoLabels())
}
# What a request log holds besides its prompts. Any other column may be the answers under another name.
LOG_COLUMN = re.compile(
    r"(.*[ _])?(id|time|timestamp|date|at)|created|model|user"
    r"|stream|temperature|top_p|max_(completion_)?tokens"
)
ANSWER_LIKE = re.compile(r"answer|label|target|gold|expect|class|categor|correct|reference|solution")
MAX_LABEL_WORDS = 4
MAX_LABEL_CHARACTERS = 40
SCORER_CHOICES = (
    "Give --scorer exact to compare whole texts, --scorer none to judge without labels, "
    "or another of number, choice, json and MODULE:FUNCTION."
)


def select_scorer(name: str, problems: list[Problem], dataset: str) -> Scorer:
    """Return the scorer called `name`. Under auto, say which one it is, or raise if there is doubt."""
    if name != AUTO_SCORER:
        return SCORERS.get(name) or FunctionScorer.load(name)
    scorer, reason = _evident_scorer(problems)
    log.info("The scorer of %s is %s, because %s", dataset, scorer.name, reason)
    return scorer


def _evident_scorer(problems: list[Problem]) -> tuple[Scorer, str]:
    """Choose by most of the rows, so that the scorer can name the line of one that differs."""
    answered = [problem for problem in problems if problem.solution.strip()]
    if not answered:
        _require_only_prompts(problems)
        return NoLabels(), "it has prompts and no answers"
    for problem in answered:
        _require_no_other_answers(problem)
    if any(problem.choices for problem in problems):
        if plain := next((problem for problem in problems if not problem.choices), None):
            raise plain.refusal("has no choices, but other rows have.")
        return ChoiceScorer(), "its questions have choices"
    answers = [problem.solution.strip() for problem in answered]
    if 2 * sum(gold_answer(answer) is not None for answer in answers) >= len(answers):
        return NumberScorer(), "its answers are numbers"
    if 2 * sum(answer.startswith(("{", "[")) for answer in answers) >= len(answers):
        return JsonScorer(), "its answers are JSON"
    if all(re.fullmatch(r"\(?[A-Za-z][.)]?", answer) for answer in answers):
        raise NibbleflowError(
            f"{answered[0].row.location}: the answers are letters, but no choices were found. "
            "If each question lists its own, give --scorer choice."
        )
    for problem, answer in zip(answered, answers, strict=True):
        if not _is_label(answer):
            raise problem.refusal(
                "the answer must be one number, JSON, or a few words without digits, for the scorer to be "
                f"certain; it is {answer[-60:]!r}. {SCORER_CHOICES}"
            )
    return ExactScorer(), "its answers are a few words each"


def _require_only_prompts(problems: list[Problem]) -> None:
    for problem in problems:
        columns = [*filled_columns(problem.row), *({"answer"} & problem.row.fields.keys())]
        others = [name for name in columns if name not in PROMPT_COLUMNS and not _is_log_column(name)]
        if others:
            raise problem.refusal(
                f"has no answer, but has the columns {', '.join(others)}. Put the right answers into a "
                "column called `answer`, or give --scorer none to judge without labels."
            )


def _is_log_column(name: str) -> bool:
    return bool(LOG_COLUMN.fullmatch(name)) and not ANSWER_LIKE.search(name)


def _require_no_other_answers(problem: Problem) -> None:
    """Refuse to take a chat's last reply for the right answer, if a column may be that instead."""
    columns = filled_columns(problem.row)
    others = [name for name in columns if ANSWER_LIKE.search(name)]
    if others and not {"answer", "answerkey"} & set(columns):
        raise problem.refusal(
            f"the right answer may be the last message, or the column {others[0]}. "
            "Call that column `answer`, or give --scorer to use the message."
        )


def _is_label(answer: str) -> bool:
    """Say whether an answer is so short that a right reply has no other wording."""
    is_short = len(answer) <= MAX_LABEL_CHARACTERS and len(answer.split()) <= MAX_LABEL_WORDS
    return is_short and not re.search(r"[\d\n]", answer)
