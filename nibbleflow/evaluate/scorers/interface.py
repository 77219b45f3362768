"""What an evaluation needs from a scorer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

from nibbleflow.evaluate.problem import Problem
from nibbleflow.evaluate.rows import filled_columns

MAX_GIVEN_CHARACTERS = 200  # of an answer that is recorded beside its reply


class Mark(NamedTuple):
    """The answer that was read from a reply, if there was one, and whether it is right."""

    given: str | None
    correct: bool


@dataclass(frozen=True)
class Scorer(ABC):
    """A way to judge replies. By default, one is right if it gives exactly the gold answer."""

    instruction = ""  # ends a chat question that has no shots
    has_question_frame = False  # whether questions are written as "Question: ... Answer:" by default

    @property
    @abstractmethod
    def name(self) -> str:
        """The name by which users and results know the scorer."""

    @property
    def code_identity(self) -> str | None:
        """A hash of the scorer's code, if that is not nibbleflow's own."""
        return None

    def with_gold(self, problem: Problem) -> Problem:
        """Read a problem's gold answer from its solution, or raise an error that names its line."""
        if not problem.solution.strip():
            columns = ", ".join(filled_columns(problem.row))
            raise problem.refusal(f"needs an `answer`, but has only {columns}.")
        return replace(problem, answer=self.read_gold(problem))

    def doubts(self, problems: list[Problem]) -> Iterator[str]:
        """Look at a whole file's gold answers. Yield a warning, or raise, if they may have been misread."""
        return iter(())

    def mark(self, problem: Problem, reply: str) -> Mark:
        """Judge a reply."""
        given = self.read_reply(problem, reply)
        if given is None:
            return Mark(None, correct=False)
        return Mark(str(given)[:MAX_GIVEN_CHARACTERS], given == problem.answer)

    @abstractmethod
    def read_gold(self, problem: Problem) -> Fraction | str | None:
        """Return the gold answer of a problem that has a solution."""

    @abstractmethod
    def read_reply(self, problem: Problem, reply: str) -> Fraction | str | None:
        """Return the answer that a reply gives, in the form of a gold answer, or None if it gives none."""
