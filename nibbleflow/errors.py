"""Expected failures. Their messages name the cause and the remedy, so they need no traceback."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pydantic import ValidationError

FAULTS_SHOWN = 12


class NibbleflowError(Exception):
    """The checkpoint, the gate or the run failed."""


class UsageError(NibbleflowError):
    """An argument can never work as given."""


class UnsupportedError(NibbleflowError):
    """The input may be sound, but nibbleflow cannot run it."""


class NotBuiltInError(UnsupportedError):
    """The built-in engine lacks a model's family or format. transformers may still define it."""


class UnreachableError(NibbleflowError):
    """A hub, store or server did not answer; a later try may work."""


class RestartNeededError(NibbleflowError):
    """A checkpoint differs from the running one in something that is fixed when an engine starts."""


class Fault(NamedTuple):
    """One thing wrong with a checkpoint. The subject is a file or a tensor."""

    subject: str
    problem: str

    def __str__(self) -> str:
        return f"{self.subject}: {self.problem}"


class CheckpointError(NibbleflowError):
    """A checkpoint is damaged or incomplete. `faults` lists all that is wrong with it."""

    def __init__(self, where: Path | str, faults: Iterable[Fault], remedy: str = "") -> None:
        self.faults = list(faults)
        super().__init__(where, self.faults, remedy)

    def __str__(self) -> str:
        where, _, remedy = self.args
        lines = [f"{where} is not a sound checkpoint:"]
        lines += [f"  {fault}" for fault in self.faults[:FAULTS_SHOWN]]
        if len(self.faults) > FAULTS_SHOWN:
            lines.append(f"  and {len(self.faults) - FAULTS_SHOWN} more; `nibbleflow verify` lists them all")
        if remedy:
            lines.append(remedy)
        return "\n".join(lines)


def summarize_validation_error(error: "ValidationError") -> str:
    """Put pydantic's findings on one line, without echoing the input back."""
    findings = [(".".join(map(str, item["loc"])), item["msg"]) for item in error.errors()[:4]]
    return "; ".join(f"{field}: {message}" if field else message for field, message in findings)
