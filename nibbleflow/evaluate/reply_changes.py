"""Measures how a candidate's replies differ from a reference's, where there are no right answers."""

import math
from collections.abc import Callable

from pydantic import BaseModel

from nibbleflow.evaluate.comparison import in_points
from nibbleflow.evaluate.evaluation import Answer, Evaluation
from nibbleflow.evaluate.statistics import Estimate, PairedCounts, mean_per_token

# Characters, and not words, so that languages without spaces are measured too.
WINDOW_CHARACTERS = 24
ENDING_CHARACTERS = 600  # a loop may follow a long sound beginning
MIN_NEW_SHARE = 0.5


class ShareChange(BaseModel):
    """The percentage of each model's replies that have some fault, and its rise in points."""

    reference: float
    candidate: float
    rise: Estimate


class ReplyChanges(BaseModel):
    """How the replies to the same prompts changed. Each bound is one-sided."""

    length: Estimate  # in percent of the reference's characters; negative if they became shorter
    cut_off: ShareChange
    repeating: ShareChange


def is_repeating(answer: Answer) -> bool:
    """Say whether most of a reply's ending only repeats stretches that the reply had before."""
    text = answer.output
    seen = set[str]()
    is_new = []
    for start in range(len(text) - WINDOW_CHARACTERS + 1):
        window = text[start : start + WINDOW_CHARACTERS]
        is_new.append(window not in seen)
        seen.add(window)
    ending = is_new[-ENDING_CHARACTERS:]
    return sum(ending) < MIN_NEW_SHARE * len(ending)


def measure_changes(reference: Evaluation, candidate: Evaluation, confidence: float) -> ReplyChanges:
    """Compare two models' replies, prompt by prompt."""
    reference_lengths = reference.mean_by_question(_length)
    ratio = mean_per_token(candidate.mean_by_question(_length), reference_lengths, confidence, math.inf)
    return ReplyChanges(
        length=in_points(Estimate(**{name: value - 1 for name, value in ratio})),
        cut_off=share_change(reference, candidate, lambda answer: answer.truncated, confidence),
        repeating=share_change(reference, candidate, is_repeating, confidence),
    )


def share_change(
    reference: Evaluation, candidate: Evaluation, has_fault: Callable[[Answer], bool], confidence: float
) -> ShareChange:
    """Compare how often two models' replies have a fault."""
    before = reference.mean_by_question(has_fault)
    after = candidate.mean_by_question(has_fault)
    rises = [late - early for early, late in zip(before, after, strict=True)]
    return ShareChange(
        reference=100 * sum(before) / len(before),
        candidate=100 * sum(after) / len(after),
        rise=in_points(PairedCounts.from_drops(rises).drop(confidence)),
    )


def _length(answer: Answer) -> int:
    return len(answer.output) + 1  # its end counts, so that no ratio divides by zero
