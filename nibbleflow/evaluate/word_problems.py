"""Generates easy one- and two-step problems with computed answers, for small models. They are not GSM8K."""

import random
from collections.abc import Iterator

NAME = "word-problems"
PEOPLE = ("Ana", "Ben", "Chen", "Dara", "Eli", "Femi", "Gita", "Hugo", "Ines", "Jon")
THINGS = ("apples", "pencils", "marbles", "stickers", "books", "shells", "coins", "cards")
NUM_TEMPLATES = 5


def word_problems() -> Iterator[tuple[str, str]]:
    """Yield an endless, fixed sequence of questions and worked answers. The templates take turns."""
    rng = random.Random(0)

    def pick(count: int) -> int:
        return int(rng.random() * count)  # the one method whose sequence Python promises to keep

    while True:
        for template in range(NUM_TEMPLATES):
            who = PEOPLE[pick(len(PEOPLE))]
            things = THINGS[pick(len(THINGS))]
            large = 11 + pick(40)
            small = 2 + pick(8)
            other = 2 + pick(8)
            yield _problem(template, who, things, large, small, other)


def _problem(template: int, who: str, things: str, large: int, small: int, other: int) -> tuple[str, str]:
    templates = [
        (
            f"{who} has {large} {things} and buys {small} more. How many {things} does {who} have now?",
            f"{who} has {large} + {small} = {large + small} {things}.",
            large + small,
        ),
        (
            f"{who} has {large} {things} and gives away {small}. How many {things} are left?",
            f"There are {large} - {small} = {large - small} {things} left.",
            large - small,
        ),
        (
            f"{who} has {small} boxes with {other} {things} in each. How many {things} is that?",
            f"That is {small} * {other} = {small * other} {things}.",
            small * other,
        ),
        (
            f"{who} shares {small * other} {things} equally among {small} friends. How many does each get?",
            f"Each gets {small * other} / {small} = {other} {things}.",
            other,
        ),
        (
            f"{who} has {large} {things}, loses {small} and then finds {other}. "
            f"How many does {who} have now?",
            f"First {large} - {small} = {large - small}. "
            f"Then {large - small} + {other} = {large - small + other}.",
            large - small + other,
        ),
    ]
    question, working, result = templates[template]
    return question, f"{working}\n#### {result}"
