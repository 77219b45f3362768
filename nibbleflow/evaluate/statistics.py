"""Confidence intervals and significance tests. A question, or a text, is the independent unit."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, pvariance
from typing import NamedTuple

from pydantic import BaseModel
from scipy.special import bdtrc, stdtrit

TWO_SIDED_95 = 0.975
MAX_MORE_QUESTIONS = 10**7
BISECTION_STEPS = 50


class Estimate(BaseModel):
    """A value with its confidence interval."""

    value: float
    low: float
    high: float


def proportion(scores: Sequence[float], trials: int = 1) -> Estimate:
    """Return the mean score with Wilson's 95% interval.

    Each score is the mean of one question's trials, which count for less the more they agree.
    """
    value = fmean(scores)
    variance = pvariance(scores)
    z = NormalDist().inv_cdf(TWO_SIDED_95)
    if variance:
        effective_trials = value * (1 - value) / variance
    elif 0 < value < 1:
        effective_trials = trials
    else:
        effective_trials = 1
    z2_over_n = z * z / (len(scores) * min(effective_trials, trials))
    center = value + z2_over_n / 2
    half_width = math.sqrt(z2_over_n * (value * (1 - value) + z2_over_n / 4))
    low = (center - half_width) / (1 + z2_over_n)
    high = (center + half_width) / (1 + z2_over_n)
    return Estimate(value=value, low=min(max(low, 0), value), high=max(min(high, 1), value))


def mean_per_token(
    sums: Sequence[float], token_counts: Sequence[float], confidence: float, upper_limit: float
) -> Estimate:
    """Return the mean over all tokens with one-sided bounds, from the sums of two texts or more.

    The tokens of one text are not taken as independent. The bounds are clipped to [0, upper_limit].
    """
    num_texts = len(sums)
    num_tokens = sum(token_counts)
    value = sum(sums) / num_tokens
    squares = sum((total - value * count) ** 2 for total, count in zip(sums, token_counts, strict=True))
    t = float(stdtrit(num_texts - 1, confidence))
    half_width = t * math.sqrt(squares * num_texts / (num_texts - 1)) / num_tokens
    return Estimate(value=value, low=max(value - half_width, 0), high=min(value + half_width, upper_limit))


def exact_p_value(lost: int, gained: int) -> float:
    """Return the chance of losing this many of the changed questions or more, if neither model is better."""
    return float(bdtrc(lost - 1, lost + gained, 0.5)) if lost else 1.0


class PairedCounts(NamedTuple):
    """The counts of a paired comparison between a reference and a candidate."""

    num_questions: float
    lost: float  # questions that only the reference got right
    gained: float  # questions that only the candidate got right

    @classmethod
    def from_drops(cls, drops: Sequence[float]) -> "PairedCounts":
        """Count from each question's drop in score.

        With trials a drop may be a fraction. The counts then keep the drops' sum and sum of squares.
        """
        net = math.fsum(drops)
        changed = max(math.fsum(drop * drop for drop in drops), abs(net))
        return cls(len(drops), (changed + net) / 2, (changed - net) / 2)

    def drop(self, confidence: float) -> Estimate:
        """Return the drop in accuracy, as a fraction, with one-sided bounds."""
        swapped = PairedCounts(self.num_questions, lost=self.gained, gained=self.lost)
        low = -swapped._upper_bound(confidence)
        return Estimate(value=self._mean_drop, low=low, high=self._upper_bound(confidence))

    def more_questions_to_decide(self, margin: float, confidence: float) -> int | None:
        """Return how many more questions it takes for a bound to clear the margin, at the present rates.

        Return None if that is out of reach.
        """

        def decides(more_questions: int) -> bool:
            growth = 1 + more_questions / self.num_questions
            grown = PairedCounts(self.num_questions * growth, self.lost * growth, self.gained * growth)
            drop = grown.drop(confidence)
            return drop.high <= margin or drop.low > margin

        too_few = 0
        enough = MAX_MORE_QUESTIONS
        if not decides(enough):
            return None
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            if decides(middle):
                enough = middle
            else:
                too_few = middle
        return enough

    @property
    def _mean_drop(self) -> float:
        return (self.lost - self.gained) / self.num_questions

    def _upper_bound(self, confidence: float) -> float:
        """Find Tango's score bound on the drop, by bisection.

        Without the continuity correction of half a question, a 5% test passes up to 5.9% of the time.
        """
        n, lost, gained = self
        z = NormalDist().inv_cdf(confidence)
        plausible = self._mean_drop
        rejected = 1.0
        for _ in range(BISECTION_STEPS):
            drop = (plausible + rejected) / 2
            linear = (2 * n - lost + gained) * drop - lost - gained
            root = math.sqrt(max(linear * linear + 8 * n * gained * drop * (1 - drop), 0))
            variance = n * max((root - linear) / (2 * n) + drop * (1 - drop), 0)
            if lost - gained + 0.5 - n * drop <= -z * math.sqrt(variance):
                rejected = drop
            else:
                plausible = drop
        return rejected
