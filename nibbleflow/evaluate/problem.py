"""One question of a data set."""

from dataclasses import dataclass, field
from fractions import Fraction
from string import ascii_uppercase
from typing import NamedTuple

from nibbleflow.errors import NibbleflowError
from nibbleflow.files.tables import TableRow

LETTERS = ascii_uppercase  # of a multiple-choice question's choices


class Turn(NamedTuple):
    """One message of a conversation."""

    role: str
    content: str


@dataclass(frozen=True)
class Problem:
    """A question with its worked solution and gold answer."""

    question: str  # with its choices, if it has any
    solution: str  # the answer as the file has it, and as a shot shows it
    answer: Fraction | str | None = None  # what a scorer has read from the solution
    choices: tuple[str, ...] = ()
    context: tuple[Turn, ...] = ()  # a system prompt and any turns before the question
    is_chat: bool = False  # whether it came as messages, which are sent as they are
    row: TableRow = field(default=TableRow("a question", {}), compare=False)

    @property
    def text(self) -> str:
        """The question with all that comes before it, by which it is told from others."""
        if not self.context:
            return self.question
        turns = [*self.context, Turn("user", self.question)]
        return "\n".join(f"[{turn.role}] {turn.content}" for turn in turns)

    def refusal(self, cause: str) -> NibbleflowError:
        """Return an error that names this problem's file and line."""
        return NibbleflowError(f"{self.row.location}: {cause}")
