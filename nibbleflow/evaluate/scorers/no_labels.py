"""Stands in for a scorer where prompts have no right answers."""

from nibbleflow.evaluate.options import NO_LABELS
from nibbleflow.evaluate.problem import Problem
from nibbleflow.evaluate.scorers.interface import Scorer


class NoLabels(Scorer):
    """Reads no answer from anything. The gate then compares the replies themselves."""

    name = NO_LABELS

    def with_gold(self, problem: Problem) -> Problem:
        return problem

    def read_gold(self, problem: Problem) -> None:
        return None

    def read_reply(self, problem: Problem, reply: str) -> None:
        return None
