"""Decides whether a candidate may be promoted."""

from fractions import Fraction
from typing import Literal

from pydantic import BaseModel

from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.evaluate.run import Evaluation


class Verdict(BaseModel):
    outcome: Literal["pass", "fail"]
    reason: str
    drop: float  # in points of accuracy; negative when the candidate is better
    margin: float
    warning: str | None = None


def check_margin(margin: float) -> None:
    if not 0 <= margin <= 100:
        raise UsageError(f"The margin is in points of accuracy, from 0 to 100; {margin} is not.")


def judge(source: Evaluation, candidate: Evaluation, margin: float) -> Verdict:
    if (source.exam, source.max_new_tokens) != (candidate.exam, candidate.max_new_tokens):
        raise NibbleflowError("The two evaluations differ in questions or settings, and cannot be compared.")
    # Exact arithmetic: a drop of just the margin passes, whatever floats would make of it.
    allowed, drop = Fraction(str(margin)), Fraction(100 * (source.correct - candidate.correct), source.total)
    change = f"{float(abs(drop)):.1f} points {'below' if drop > 0 else 'above'}" if drop else "level with"
    warning = None
    if Fraction(100 * source.correct, source.total) <= allowed:
        warning = (
            f"The source itself scores only {source.accuracy:.1%}, so no candidate could have failed: "
            "this verdict says nothing about quality. Use questions that the model can answer."
        )
    return Verdict(
        outcome="pass" if drop <= allowed else "fail",
        reason=f"the candidate is {change} the source, and the margin is {margin:g}",
        drop=float(drop),
        margin=margin,
        warning=warning,
    )
