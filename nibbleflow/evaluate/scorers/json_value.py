"""Scores replies by the JSON value that they hold."""

import json
import re
from decimal import Decimal, InvalidOperation
from typing import Any

from nibbleflow.evaluate.problem import Problem
from nibbleflow.evaluate.replies import after_thinking
from nibbleflow.evaluate.scorers.interface import Scorer

_CODE_BLOCK = re.compile(r"^[ \t]*```[^\n`]*\n(.*?)```[ \t]*$", re.DOTALL | re.MULTILINE)
_UNREADABLE = (ValueError, RecursionError, InvalidOperation)


class JsonScorer(Scorer):
    """Compares values, so the order of keys, the spacing and the spelling of numbers do not count."""

    name = "json"

    def read_gold(self, problem: Problem) -> str:
        try:
            return _canonical(_DECODER.decode(problem.solution))
        except _UNREADABLE as error:
            raise problem.refusal(f"the answer is not valid JSON ({error}).") from None

    def read_reply(self, problem: Problem, reply: str) -> str | None:
        """Read the last code block, or else the reply, from the first bracket of the gold answer's kind."""
        text = after_thinking(reply) or ""
        text = [text, *_CODE_BLOCK.findall(text)][-1].strip()
        bracket = str(problem.answer)[0]
        # Only the first: a later one may open a part of a value that is wrong or cut off.
        start = text.find(bracket) if bracket in "{[" and not text.startswith(("{", "[")) else 0
        try:
            value, end = _DECODER.raw_decode(text, max(start, 0))
            is_whole = isinstance(value, dict | list) or not text[end:].strip()
            return _canonical(value) if is_whole else None
        except _UNREADABLE:
            return None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("a key is repeated")
    return members


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")


def _canonical(value: Any) -> str:
    """Write a value so that equal values have equal texts. Unlike in Python, true does not equal 1."""
    if isinstance(value, dict):
        members = (f"{_canonical(key)}: {_canonical(value[key])}" for key in sorted(value))
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_canonical, value)) + "]"
    if isinstance(value, Decimal):
        if not value:
            return "0"
        if abs(value.adjusted()) > 1000:
            raise ValueError("a number has over 1,000 digits")
        digits = f"{value:f}"
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    # Half of a surrogate pair could not be stored.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


_DECODER = json.JSONDecoder(
    object_pairs_hook=_unique_keys, parse_float=Decimal, parse_int=Decimal, parse_constant=_refuse_constant
)
