"""Reads the choices of a multiple-choice question from a row, in the layouts that data sets have."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.problem import LETTERS
from nibbleflow.files.tables import TableRow, nested_value

LIST_COLUMNS = ("choices", "options")
CHOICE_COLUMN = re.compile(r"(?:choice|option)[ _]?([a-z]|\d+)")
EMPTY: tuple[Any, ...] = (None, "", [])


class Choices(NamedTuple):
    """A row's choices, with the data set's own labels for them if it has any."""

    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()


def read_choices(row: TableRow) -> Choices:
    """Read choices from a list, from ARC's texts and labels, or from a column for each. There may be none."""
    lists = [row.fields[name] for name in LIST_COLUMNS if row.fields.get(name) not in EMPTY]
    texts = nested_value(lists[0]) if lists else _from_columns(row)
    is_logged_response = isinstance(texts, list) and all(
        isinstance(text, dict) and "message" in text for text in texts
    )
    if (not lists and not texts) or is_logged_response:
        return Choices(())
    labels = ()
    if isinstance(texts, dict) and texts.keys() == {"text", "label"}:
        labels = texts["label"]
        texts = texts["text"]
    is_list = isinstance(texts, list) and all(isinstance(text, str | int | float) for text in texts)
    if not is_list or not 2 <= len(texts) <= len(LETTERS) or (labels and len(labels) != len(texts)):
        raise NibbleflowError(
            f'{row.location}: the choices must be a list of 2 to {len(LETTERS)} texts, such as ["yes", "no"].'
        )
    if "answer_index" in row.fields:  # MMLU-Pro pads its lists
        while texts[-1] == "N/A" and len(texts) > 2:
            texts = texts[:-1]
    return Choices(tuple(str(text).strip() for text in texts), tuple(map(str, labels)))


def with_choices(question: str, choices: Sequence[str]) -> str:
    """Add a line for each choice, under its letter."""
    return question + "".join(
        f"\n{letter}. {choice}" for letter, choice in zip(LETTERS, choices, strict=False)
    )


def _from_columns(row: TableRow) -> list[Any]:
    columns = [name for name in row.fields if CHOICE_COLUMN.fullmatch(name)]
    if not columns and {"a", "b", "c"} <= row.fields.keys():  # two such columns may be a sum's operands
        columns = [name for name in row.fields if name.upper() in tuple(LETTERS[:10])]
    columns.sort(key=lambda name: (len(name), name))  # option_10 comes after option_9
    texts = [row.fields[name] for name in columns]
    while texts and texts[-1] in EMPTY:
        texts.pop()
    if any(text in EMPTY for text in texts):
        raise NibbleflowError(f"{row.location}: a choice is empty, though a later one is not.")
    return texts
