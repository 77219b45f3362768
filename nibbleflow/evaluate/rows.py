"""Turns a table's rows into questions, each of which counts once."""

import ast
import hashlib
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.protocols import Problem
from nibbleflow.evaluate.scorers.choice import LETTERS, with_choices
from nibbleflow.evaluate.scorers.number import gold_answer
from nibbleflow.files.tables import TableRow

LIST_COLUMNS = ("choices", "options")
CHOICE_COLUMN = re.compile(r"(?:choice|option)[ _]?(?:[a-z]|\d)")
CONTEXT_COLUMNS = ("context", "passage", "body", "input", "system", "table", "image")


def parse_problem(row: TableRow, verbatim: bool = False) -> Problem:
    """Validate a row and read its gold answer. Its texts are stripped unless `verbatim` is set."""
    question = row.fields.get("question")
    solution = row.fields.get("answer")
    if not isinstance(question, str) or not question.strip() or solution in (None, ""):
        columns = ", ".join(_filled_columns(row)) or "nothing"
        raise NibbleflowError(f"{row.location}: needs a `question` and an `answer`, but has {columns}.")
    solution = str(solution)
    choices = _read_choices(row)
    if re.search("[\ud800-\udfff]", "".join([question, solution, *choices])):
        raise NibbleflowError(f"{row.location}: holds half of a surrogate pair, which is not valid Unicode.")
    if choices:
        letter = _right_letter(row, solution.strip(), choices)
        return Problem(with_choices(question.strip(), choices), letter, letter, choices)
    answer = gold_answer(solution.strip())
    if answer is None:
        raise NibbleflowError(
            f"{row.location}: the answer must be one number such as 1,234.5, or end in `#### NUMBER`; "
            f"it is {solution[-60:]!r}."
        )
    if verbatim:
        return Problem(question, solution, answer)
    return Problem(question.strip(), solution.strip(), answer)


def distinct_problems(rows: list[TableRow], verbatim: bool) -> list[Problem]:
    """Parse rows, and keep the first of each question. Copies would pass for independent evidence."""
    firsts: dict[str, tuple[TableRow, Problem]] = {}
    for row in rows:
        problem = parse_problem(row, verbatim)
        first_row, first = firsts.setdefault(question_key(problem.question), (row, problem))
        if first.answer != problem.answer:
            raise NibbleflowError(
                f"{row.location}: the answer is {problem.answer}, but that of the same question is "
                f"{first.answer} in {first_row.location}."
            )
    return [problem for _, problem in firsts.values()]


def question_key(question: str) -> str:
    """Return what copies of a question share, though their spaces or letter case differ."""
    return " ".join(unicodedata.normalize("NFC", question).casefold().split())


def questions_digest(problems: list[Problem]) -> str:
    """Hash the questions, by which a public data set is known in any file."""
    keys = "\n".join(question_key(problem.question) for problem in problems)
    return hashlib.sha256(keys.encode()).hexdigest()[:16]


def unread_column_warnings(rows: list[TableRow]) -> Iterator[str]:
    """Name the columns without which the questions may make no sense."""
    for column in CONTEXT_COLUMNS:
        if any(row.fields.get(column) for row in rows):
            yield f"The column `{column}` is not shown to the model. Put what it needs into `question`."


def _filled_columns(row: TableRow) -> list[str]:
    return [name for name, value in row.fields.items() if value not in (None, "", [])]


def _read_choices(row: TableRow) -> tuple[str, ...]:
    """Read a row's choices, from a list or from a column for each. A numeric question has none."""
    filled = _filled_columns(row)
    lists = [row.fields[name] for name in LIST_COLUMNS if name in filled]
    columns = sorted(name for name in row.fields if CHOICE_COLUMN.fullmatch(name))
    if not columns and {"a", "b", "c"} <= row.fields.keys():  # two such columns may be a sum's operands
        columns = sorted(name for name in row.fields if name.upper() in tuple(LETTERS[:10]))
    if lists:
        choices = _parse_list(lists[0]) if isinstance(lists[0], str) else lists[0]
    elif any(name in filled for name in columns):
        while columns[-1] not in filled:
            columns.pop()
        choices = [row.fields[name] for name in columns]
    else:
        return ()
    is_list = isinstance(choices, list) and all(isinstance(choice, str | int | float) for choice in choices)
    if not is_list or not 2 <= len(choices) <= len(LETTERS):
        raise NibbleflowError(
            f'{row.location}: the choices must be a list of 2 to {len(LETTERS)} texts, such as ["yes", "no"].'
        )
    return tuple(str(choice).strip() for choice in choices)


def _parse_list(cell: str) -> Any:
    """Read a list as JSON or pandas writes it into a CSV cell."""
    try:
        return ast.literal_eval(cell.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def _right_letter(row: TableRow, answer: str, choices: tuple[str, ...]) -> str:
    """Read the answer as an index from 0, a letter or the text of one choice."""
    letters = tuple(LETTERS[: len(choices)])
    # Digits are always an index. Were they a choice's text in some rows, other rows would be misread.
    if re.fullmatch(r"\d{1,2}(\.0)?", answer):
        if (index := int(float(answer))) < len(letters):
            return letters[index]
    elif answer.upper() in letters:
        return answer.upper()
    elif choices.count(answer) == 1 and not answer.isdecimal():
        return letters[choices.index(answer)]
    raise NibbleflowError(
        f"{row.location}: the answer must be a letter from A to {letters[-1]}, or an index from 0 to "
        f"{len(letters) - 1}; it is {answer[-60:]!r}."
    )
