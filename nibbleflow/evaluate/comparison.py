"""Compares a candidate's answers with a reference's, question by question."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Literal, NamedTuple

from pydantic import BaseModel

from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.sequential import Look
from nibbleflow.evaluate.statistics import Estimate, PairedCounts, exact_p_value

Outcome = Literal["pass", "fail", "inconclusive"]


class EvaluationPair(NamedTuple):
    """Two models' answers to the same questions."""

    reference: Evaluation
    candidate: Evaluation


class ReserveScores(BaseModel):
    """What the reserve added to a comparison."""

    questions: int
    reference_accuracy: float
    candidate_accuracy: float
    drop_without: Estimate  # on the data set's own questions, at the first look


class Comparison(BaseModel):
    """A candidate's accuracy against one reference's, on all the questions that both were asked."""

    drop: Estimate  # in points; each bound is one-sided
    lost: int
    gained: int
    p_value: float
    more_questions: int | None = None  # how many more would decide an inconclusive comparison
    confidence: float | None = None  # of the bounds, which a reserve makes stricter than the policy's
    reserve: ReserveScores | None = None


def compare(pairs: Sequence[EvaluationPair], looks: Sequence[Look], margin: float) -> Comparison:
    """Compare the data set's answers, and any from the reserve. There is a pair for each look so far."""
    drops_by_look = [_drops(*pair) for pair in pairs]
    drops = [drop for look_drops in drops_by_look for drop in look_drops]
    confidence = looks[len(pairs) - 1].confidence
    counts = PairedCounts.from_drops(drops)
    lost = sum(question_drop > 0 for question_drop in drops)
    gained = sum(question_drop < 0 for question_drop in drops)
    comparison = Comparison(
        drop=in_points(counts.drop(confidence)),
        lost=lost,
        gained=gained,
        p_value=exact_p_value(lost, gained),
        confidence=confidence,
    )
    if compare_with_limit(comparison.drop, margin) == "inconclusive":
        comparison.more_questions = counts.more_questions_to_decide(margin / 100, confidence)
    if added := pairs[1:]:
        num_answers = sum(pair.reference.total for pair in added)
        comparison.reserve = ReserveScores(
            questions=len(drops) - len(drops_by_look[0]),
            reference_accuracy=sum(pair.reference.correct for pair in added) / num_answers,
            candidate_accuracy=sum(pair.candidate.correct for pair in added) / num_answers,
            drop_without=in_points(PairedCounts.from_drops(drops_by_look[0]).drop(looks[0].confidence)),
        )
    return comparison


def compare_with_limit(estimate: Estimate, limit: float) -> Outcome:
    """Pass if the whole interval is within the limit, and fail if all of it is beyond."""
    if estimate.high <= limit:
        return "pass"
    if estimate.low > limit:
        return "fail"
    return "inconclusive"


def _drops(reference: Evaluation, candidate: Evaluation) -> list[float]:
    """Return each question's drop in the share of right answers."""
    before = reference.mean_by_question(attrgetter("correct"))
    after = candidate.mean_by_question(attrgetter("correct"))
    return [early - late for early, late in zip(before, after, strict=True)]


def in_points(estimate: Estimate) -> Estimate:
    """Convert an estimate from a fraction to points."""
    return Estimate(**{name: round(100 * value, 9) for name, value in estimate})
