"""Scores replies by their whole text."""

import unicodedata

from nibbleflow.evaluate.problem import Problem
from nibbleflow.evaluate.replies import NEXT_QUESTION, after_thinking
from nibbleflow.evaluate.scorers.interface import Scorer


class ExactScorer(Scorer):
    """Compares a whole reply with the gold text, apart from letter case, spacing and a final full stop."""

    name = "exact"

    def read_gold(self, problem: Problem) -> str:
        return _comparable(problem.solution)

    def read_reply(self, problem: Problem, reply: str) -> str | None:
        text = after_thinking(reply) or ""
        return _comparable(text.partition(NEXT_QUESTION)[0]) or None


def _comparable(text: str) -> str:
    words = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    return words.removesuffix(".") or words
