"""Turns a table's rows into questions, each of which counts once."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.choice_columns import EMPTY, Choices, read_choices, with_choices
from nibbleflow.evaluate.conversations import read_content, read_conversation
from nibbleflow.evaluate.problem import LETTERS, Problem, Turn
from nibbleflow.files.tables import TableRow

QUESTION_COLUMNS = ("question", "messages", "prompt")  # the first that a row has is asked
PROMPT_COLUMNS = (*QUESTION_COLUMNS, "system")
MESSAGES_IN_A_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
CONTEXT_COLUMNS = ("context", "passage", "body", "input", "instruction", "table", "image", "tools")


def read_problem(row: TableRow, verbatim: bool = False) -> Problem:
    """Read a row's question and solution. A scorer reads the gold answer from that.

    Texts are stripped, unless they are messages or `verbatim` is set.
    """
    columns = filled_columns(row)
    column = next((name for name in QUESTION_COLUMNS if name in columns), None)
    asked = row.fields.get(column or "")
    is_chat = column == "messages" or isinstance(asked, list) or bool(MESSAGES_IN_A_CELL.match(str(asked)))
    if not (is_chat or (isinstance(asked, str) and asked.strip())):
        found = ", ".join(columns) or "nothing"
        raise NibbleflowError(
            f"{row.location}: needs a `question` or `messages` to ask, but has {found}. "
            "If your columns have other names, rename them to `question` and `answer`."
        )
    turns = read_conversation(asked, row.location) if is_chat else [Turn("user", str(asked))]
    logged_reply = turns.pop().content if turns[-1].role == "assistant" else ""
    question = turns.pop().content
    if "system" in columns and not any(turn.role == "system" for turn in turns):
        turns.insert(0, Turn("system", read_content(row.fields["system"], f"{row.location}, system").strip()))
    choices = read_choices(row)
    solution = _read_solution(row, choices) or logged_reply
    if not verbatim:
        question = question if is_chat else question.strip()
        solution = solution.strip()
    problem = Problem(
        question=with_choices(question, choices.texts),
        solution=solution,
        choices=choices.texts,
        context=tuple(turns),
        is_chat=is_chat,
        row=row,
    )
    if re.search("[\ud800-\udfff]", problem.text + solution):
        raise problem.refusal("holds half of a surrogate pair, which is not valid Unicode.")
    return problem


def distinct_problems(problems: Iterable[Problem], keep_first_answer: bool = False) -> list[Problem]:
    """Keep the first of each question. Copies would pass for independent evidence.

    Copies with different answers are refused, unless `keep_first_answer` is set.
    """
    firsts: dict[str, Problem] = {}
    for problem in problems:
        first = firsts.setdefault(question_key(problem.text), problem)
        if first.answer != problem.answer and not keep_first_answer:
            raise problem.refusal(
                f"the answer is {problem.answer!s:.60}, but that of the same question is "
                f"{first.answer!s:.60} in {first.row.location}."
            )
    return list(firsts.values())


def question_key(question: str) -> str:
    """Return what copies of a question share, though their spaces or letter case differ."""
    return " ".join(unicodedata.normalize("NFC", question).casefold().split())


def questions_digest(problems: list[Problem]) -> str:
    """Hash the questions, by which a public data set is known in any file."""
    keys = "\n".join(question_key(problem.text) for problem in problems)
    return hashlib.sha256(keys.encode()).hexdigest()[:16]


def in_fixed_random_order(problems: Iterable[Problem]) -> list[Problem]:
    """Shuffle problems that may be sorted by topic or difficulty, so that the first are a fair sample."""
    return sorted(problems, key=lambda problem: hashlib.sha256(question_key(problem.text).encode()).digest())


def unread_column_warnings(rows: list[TableRow]) -> Iterator[str]:
    """Name the columns without which the questions may make no sense."""
    asked = [name for name in QUESTION_COLUMNS if any(row.fields.get(name) for row in rows)]
    for column in (*CONTEXT_COLUMNS, *asked[1:]):
        if any(row.fields.get(column) and row.fields.get(asked[0]) for row in rows):
            yield f"The column `{column}` is not shown to the model. Put what it needs into `{asked[0]}`."


def filled_columns(row: TableRow) -> list[str]:
    """List the columns in which a row has a value."""
    return [name for name, value in row.fields.items() if value not in EMPTY]


def _read_solution(row: TableRow, choices: Choices) -> str:
    """Return a row's answer as text, which is empty if it has none."""
    value: Any = row.fields.get("answer", row.fields.get("answerkey"))
    if value is None:
        return ""
    if choices.labels:  # ARC labels some questions' choices from 1
        if str(value).strip() not in choices.labels:
            labels = ", ".join(choices.labels)
            raise NibbleflowError(
                f"{row.location}: the answer {value!r:.60} is not among the labels {labels}."
            )
        return LETTERS[choices.labels.index(str(value).strip())]
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)
