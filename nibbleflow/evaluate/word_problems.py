"""Generated one- and two-step problems with computed answers: easy ones, for small models. Not GSM8K."""

import random
from collections.abc import Iterator

NAME = "word-problems"
PEOPLE = ("Ana", "Ben", "Chen", "Dara", "Eli", "Femi", "Gita", "Hugo", "Ines", "Jon")
THINGS = ("apples", "pencils", "marbles", "stickers", "books", "shells", "coins", "cards")


def word_problems() -> Iterator[tuple[str, str]]:
    """An endless, fixed sequence of questions and worked answers; the kinds take turns."""
    rng = random.Random(0)

    def pick(count: int) -> int:
        return int(rng.random() * count)  # the one method whose sequence Python promises to keep

    while True:
        for kind in range(5):
            who = PEOPLE[pick(len(PEOPLE))]
            things = THINGS[pick(len(THINGS))]
            yield _problem(kind, who, things, 11 + pick(40), 2 + pick(8), 2 + pick(8))


def _problem(kind: int, who: str, things: str, many: int, few: int, other: int) -> tuple[str, str]:
    question, working, result = [
        (
            f"{who} has {many} {things} and buys {few} more. How many {things} does {who} have now?",
            f"{who} has {many} + {few} = {many + few} {things}.",
            many + few,
        ),
        (
            f"{who} has {many} {things} and gives away {few}. How many {things} are left?",
            f"There are {many} - {few} = {many - few} {things} left.",
            many - few,
        ),
        (
            f"{who} has {few} boxes with {other} {things} in each. How many {things} is that?",
            f"That is {few} * {other} = {few * other} {things}.",
            few * other,
        ),
        (
            f"{who} shares {few * other} {things} equally among {few} friends. How many does each get?",
            f"Each gets {few * other} / {few} = {other} {things}.",
            other,
        ),
        (
            f"{who} has {many} {things}, loses {few} and then finds {other}. How many does {who} have now?",
            f"First {many} - {few} = {many - few}. Then {many - few} + {other} = {many - few + other}.",
            many - few + other,
        ),
    ][kind]
    return question, f"{working}\n#### {result}"
