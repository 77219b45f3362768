"""Scores replies by their whole text."""

import unicodedata

from nibbleflow.evaluate.problem import Problem
from nibbleflow.evaluate.replies import final_part
from nibbleflow.evaluate.scorers.interface import Scorer


class ExactScorer(Scorer):
    """Compares a whole reply with the gold text, apart from letter case, spacing and a final full stop."""

    name = "exact"

    def read_gold(self, problem: Problem) -> str:
        return _comparable(problem.solution)

    def read_reply(self, problem: Problem, reply: str) -> str | None:
        return _comparable(final_part(reply) or "") or None


def _comparable(text: str) -> str:
    words = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    return words.removesuffix(".") or words
