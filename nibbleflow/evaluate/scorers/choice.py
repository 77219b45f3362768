"""Scores replies by the choice that they give."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nibbleflow.evaluate.problem import LETTERS, Problem
from nibbleflow.evaluate.replies import boxes, final_part
from nibbleflow.evaluate.scorers.interface import Scorer

_INDEX = re.compile(r"\d{1,2}(\.0)?")
_GOLD_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")
# "A" and "I" are also words. Before other words, they are a choice only if a reason follows.
_LETTER = r"[\s(\[]*([A-Z])(?![\w'])(?!(?<=[AI]) (?!(?:because|since|as|and|which|so)\b)[a-z])"
_STATED = re.compile(
    rf"(?:####|(?i:\b(?:answer|choice|option) is\b:?|\banswer ?:))(?i: option| choice)?{_LETTER}"
)
_LEADING = re.compile(_LETTER)
_FORMATTING = re.compile(r"\\(?:text(?:bf|rm)?|math(?:bf|rm))|[*${}]")


class ChoiceScorer(Scorer):
    """Compares the letter in a reply with that of the right choice."""

    name = "choice"
    instruction = "\n\nEnd with the letter of the right choice in \\boxed{}."
    has_question_frame = True

    def with_gold(self, problem: Problem) -> Problem:
        problem = super().with_gold(problem)
        return replace(problem, solution=str(problem.answer))

    def read_gold(self, problem: Problem) -> str:
        """Read an index from 0, a letter or the text of one choice."""
        answer = problem.solution.strip()
        choices = problem.choices
        letters = _letters(choices)
        # Digits are always an index. Were they a choice's text in some rows, other rows would be misread.
        if _INDEX.fullmatch(answer):
            if (index := int(float(answer))) < len(choices):
                return letters[index]
        elif (letter := _GOLD_LETTER.fullmatch(answer)) and letter[1].upper() in letters:
            return letter[1].upper()
        elif choices.count(answer) == 1 and not answer.isdecimal():
            return letters[choices.index(answer)]
        forms = f"a letter from A to {letters[-1]}"
        if choices:
            forms += f", or an index from 0 to {len(choices) - 1}"
        raise problem.refusal(f"the answer must be {forms}; it is {answer[-60:]!r}.")

    def doubts(self, problems: list[Problem]) -> Iterator[str]:
        """Look for answers that may be the text of a choice, and for digits that may count from 1."""
        written = [(problem, str(problem.row.fields.get("answer")).strip()) for problem in problems]
        if all(text in problem.choices for problem, text in written):
            for problem, text in written:
                if LETTERS[problem.choices.index(text)] != problem.answer:
                    raise problem.refusal(
                        f"the answer {text} may be an index or a letter, or a choice's text. "
                        "Write the answers as letters in brackets, such as (B)."
                    )
        digits = [(problem, text) for problem, text in written if _INDEX.fullmatch(text)]
        if not digits:
            return
        remedy = "Write the answers as letters."
        if any(float(text) == 0 for _, text in digits):
            return
        first, text = digits[0]
        if any(re.fullmatch(r"(choice|option)[ _]?1", column) for column in first.row.fields):
            raise first.refusal(f"the answer {text} may count from 0, or from 1 as the columns do. {remedy}")
        yield f"Answers are read as indices from 0, but none is 0, so they may count from 1. {remedy}"

    def read_reply(self, problem: Problem, reply: str) -> str | None:
        return extract_choice(reply, problem.choices)


def extract_choice(reply: str, choices: Sequence[str]) -> str | None:
    """Return the letter in the last box, else the last one stated as the answer, else the one that leads.

    A reply that is just the text of one choice gives that choice.
    """
    text = final_part(reply)
    if text is None:
        return None
    plain = _FORMATTING.sub("", text)
    boxed = [_FORMATTING.sub("", box) for box in boxes(text)[-1:]]
    first_line = plain.strip().partition("\n")[0]
    candidates = [
        *(_letter_of(box, choices) for box in boxed),
        *reversed(_STATED.findall(plain)),
        _letter_of(first_line, choices),
    ]
    return next((letter for letter in candidates if letter in _letters(choices)), None)


def _letters(choices: Sequence[str]) -> tuple[str, ...]:
    """List the letters that can be answers. A question that lists its choices itself may use any."""
    return tuple(LETTERS[: len(choices) or None])


def _letter_of(text: str, choices: Sequence[str]) -> str | None:
    """Find the choice that a short text begins with the letter of, or repeats."""
    texts = [_comparable(choice) for choice in choices]
    is_bare_letter = re.fullmatch(r"\W*[A-Z]\W*", text)
    if not is_bare_letter and texts.count(_comparable(text)) == 1:
        return LETTERS[texts.index(_comparable(text))]
    match = _LEADING.match(text)
    return match[1] if match else None


def _comparable(text: str) -> str:
    return _FORMATTING.sub("", text).strip(" .").casefold()
