"""Intervals and tests. A question, or a text, is the unit that counts as independent."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, pvariance
from typing import NamedTuple

from pydantic import BaseModel
from scipy.special import bdtrc, stdtrit

TWO_SIDED_95 = 0.975
MOST_QUESTIONS = 10**7


class Estimate(BaseModel):
    value: float
    low: float
    high: float


def proportion(scores: Sequence[float], trials: int = 1) -> Estimate:
    """Wilson's 95% interval. Each score is a question's mean, whose trials count for less as they agree."""
    value = fmean(scores)
    spread = pvariance(scores)
    z = NormalDist().inv_cdf(TWO_SIDED_95)
    worth = value * (1 - value) / spread if spread else trials if 0 < value < 1 else 1
    slack = z * z / (len(scores) * min(worth, trials))
    half = math.sqrt(slack * (value * (1 - value) + slack / 4))
    low, high = ((value + slack / 2 + sign * half) / (1 + slack) for sign in (-1, 1))
    return Estimate(value=value, low=min(max(low, 0), value), high=max(min(high, 1), value))


def mean_per_token(sums: Sequence[float], counts: Sequence[int], confidence: float, most: float) -> Estimate:
    """From two texts or more, with one-sided bounds. Tokens of one text are not taken as independent."""
    value = sum(sums) / sum(counts)
    texts = len(sums)
    squares = sum((total - value * count) ** 2 for total, count in zip(sums, counts, strict=True))
    half = float(stdtrit(texts - 1, confidence)) * math.sqrt(squares * texts / (texts - 1)) / sum(counts)
    return Estimate(value=value, low=max(value - half, 0), high=min(value + half, most))


def exact_p(lost: int, gained: int) -> float:
    """The chance of losing this many of the changed questions or more, if neither model is better."""
    return float(bdtrc(lost - 1, lost + gained, 0.5)) if lost else 1.0


class Paired(NamedTuple):
    """Questions that only the reference got right, and only the candidate."""

    questions: float
    lost: float
    gained: float

    @classmethod
    def of(cls, drops: Sequence[float]) -> "Paired":
        """With trials a drop may be a fraction; the counts then have the same sum and sum of squares."""
        net = math.fsum(drops)
        changed = max(math.fsum(drop * drop for drop in drops), abs(net))
        return cls(len(drops), (changed + net) / 2, (changed - net) / 2)

    def drop(self, confidence: float) -> Estimate:
        """With one-sided bounds."""
        low = -Paired(self.questions, self.gained, self.lost)._upper_bound(confidence)
        return Estimate(value=self._mean, low=low, high=self._upper_bound(confidence))

    def more_to_decide(self, margin: float, confidence: float) -> int | None:
        """Until a bound clears the margin, if the rates stay as they are. None if that is out of reach."""

        def decides(more: int) -> bool:
            drop = Paired(*(count * (1 + more / self.questions) for count in self)).drop(confidence)
            return drop.high <= margin or drop.low > margin

        too_few = 0
        enough = MOST_QUESTIONS
        if not decides(enough):
            return None
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            too_few, enough = (too_few, middle) if decides(middle) else (middle, enough)
        return enough

    @property
    def _mean(self) -> float:
        return (self.lost - self.gained) / self.questions

    def _upper_bound(self, confidence: float) -> float:
        """Tango's score bound. Without the half question added, a 5% test passes up to 5.9% of the time."""
        (count, lost, gained) = self
        z = NormalDist().inv_cdf(confidence)
        kept = self._mean
        refuted = 1.0
        for _ in range(50):
            drop = (kept + refuted) / 2
            linear = (2 * count - lost + gained) * drop - lost - gained
            root = math.sqrt(max(linear * linear + 8 * count * gained * drop * (1 - drop), 0))
            variance = count * max((root - linear) / (2 * count) + drop * (1 - drop), 0)
            is_refuted = lost - gained + 0.5 - count * drop <= -z * math.sqrt(variance)
            kept, refuted = (kept, drop) if is_refuted else (drop, refuted)
        return refuted
