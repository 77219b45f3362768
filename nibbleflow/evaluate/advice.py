"""Works out, from a verdict that is no pass, which options to change."""

import math
from typing import Any, NamedTuple

from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.gate import Verdict
from nibbleflow.evaluate.options import GSM8K_TRAIN, TaskOptions

MAX_FIDELITY_TEXTS = 1000
HEADROOM = 2  # the questions that would just decide at the present rates do so only half of the time
MAX_TRIALS = 16
HOPELESS_GROWTH = 20  # a candidate that needs so many times the questions is better made again


class Advice(NamedTuple):
    """New values for some options, and the reason for them."""

    reason: str
    changes: dict[str, Any]


def more_evidence(
    verdict: Verdict, candidate: Evaluation, options: TaskOptions, has_gsm8k_reserve: bool
) -> Advice | None:
    """Say how to get what the verdict lacks, or return None if it is the candidate that must be better."""
    if verdict.outcome != "inconclusive" or verdict.policy is None:
        return None
    if verdict.outcome_of("truncation") == "inconclusive":
        return Advice(
            "Most of the reference's answers were cut off.", {"max_new_tokens": 4 * candidate.max_new_tokens}
        )
    if verdict.outcome_of("KL") == "inconclusive":
        return Advice("KL could not be measured, so judge without it.", {"fidelity_texts": 0})
    drops = [comparison.drop.value for comparison in verdict.comparisons.values()]
    kls = [divergence.kl.value for divergence in verdict.divergences.values()]
    if max(drops) >= verdict.margin or max(kls, default=0) >= verdict.policy.max_kl:
        return None
    if not verdict.undecided_references:
        texts = min(divergence.texts for divergence in verdict.divergences.values())
        if texts < (options.fidelity_texts or 0) or texts >= MAX_FIDELITY_TEXTS:  # there are no more
            return None
        changes = {"fidelity_texts": min(4 * texts, MAX_FIDELITY_TEXTS)}
        return Advice("KL is under its limit, but too few texts were read to prove that.", changes)
    return _more_questions(verdict, candidate, options, has_gsm8k_reserve)


def _more_questions(
    verdict: Verdict, candidate: Evaluation, options: TaskOptions, has_gsm8k_reserve: bool
) -> Advice | None:
    num_asked = candidate.total // candidate.protocol.trials
    if not verdict.more_questions:
        return None
    reason = "The drop is within the margin, but too few questions were asked to prove that."
    if options.num_questions == num_asked:
        wanted = num_asked + HEADROOM * verdict.more_questions
        return Advice(reason, {"num_questions": None if wanted > 1000 else 50 * math.ceil(wanted / 50)})
    if has_gsm8k_reserve and verdict.reserve is None:
        return Advice(f"{reason} The reserve has up to 7,473 more.", {"reserve": GSM8K_TRAIN})
    if (
        options.temperature
        and options.trials < MAX_TRIALS
        and verdict.more_questions < HOPELESS_GROWTH * num_asked
    ):
        return Advice(
            f"{reason} More trials narrow the bounds too.", {"trials": min(4 * options.trials, MAX_TRIALS)}
        )
    return None
