"""Shows the choices of a multiple-choice question, and finds the one that a reply gives."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from nibbleflow.evaluate.replies import boxes, final_part

LETTERS = ascii_uppercase
# "A" and "I" are also words. Before other words, they are a choice only if a reason follows.
_LETTER = r"[\s(\[]*([A-Z])(?![\w'])(?!(?<=[AI]) (?!(?:because|since|as|and|which|so)\b)[a-z])"
_STATED = re.compile(
    rf"(?:####|(?i:\b(?:answer|choice|option) is\b:?|\banswer ?:))(?i: option| choice)?{_LETTER}"
)
_LEADING = re.compile(_LETTER)
_FORMATTING = re.compile(r"\\(?:text(?:bf|rm)?|math(?:bf|rm))|[*${}]")


def with_choices(question: str, choices: Sequence[str]) -> str:
    """Add a line for each choice, under its letter."""
    return question + "".join(
        f"\n{letter}. {choice}" for letter, choice in zip(LETTERS, choices, strict=False)
    )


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
    return next((letter for letter in candidates if letter and letter in LETTERS[: len(choices)]), None)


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
