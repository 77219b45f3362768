"""Works out, from a verdict that is no pass, which options to change."""

import math
from typing import Any, NamedTuple

from nibbleflow.evaluate.checks import AGREEMENT
from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.fidelity import REPLIES
from nibbleflow.evaluate.gate import Verdict
from nibbleflow.evaluate.options import DEFAULT_FIDELITY_TEXTS, QuestionOptions, TaskOptions

MAX_FIDELITY_TEXTS = 1000
HEADROOM = 2  # the questions that would just decide at the present rates do so only half of the time
MAX_TRIALS = 16
HOPELESS_GROWTH = 20  # a candidate that needs so many times the questions is better made again


class Advice(NamedTuple):
    """New values for some options, and the reason for them."""

    reason: str
    changes: dict[str, Any]


def more_evidence(
    verdict: Verdict, candidate: Evaluation, options: TaskOptions, beyond_dataset: Advice | None
) -> Advice | None:
    """Say how to get what the verdict lacks, or return None if it is the candidate that must be better.

    `beyond_dataset` says how to ask more questions than the data set has, if there is a way.
    """
    if verdict.outcome != "inconclusive" or verdict.policy is None:
        return None
    if all(check.outcome == "pass" for check in verdict.checks if not check.suite):
        return _more_for_suite(verdict, candidate, options)
    if verdict.replies:
        return _more_replies(verdict, candidate, options)
    if verdict.outcome_of("truncation") == "inconclusive":
        changes = {"max_new_tokens": 2 * candidate.max_new_tokens}
        return Advice("Most of the reference's answers were cut off.", changes)
    if verdict.outcome_of("KL") == "inconclusive":
        return Advice("KL could not be measured, so judge without it.", {"fidelity_texts": 0})
    drops = [comparison.drop.value for comparison in verdict.comparisons.values()]
    kls = [divergence.kl.value for divergence in verdict.divergences.values()]
    if max(drops) >= verdict.margin or max(kls, default=0) >= verdict.policy.max_kl:
        return None
    if any(verdict.outcome_of(f"KL on {kind}") == "inconclusive" for kind in verdict.divergences):
        return _more_texts(verdict, options)
    return _more_questions(verdict, candidate, options, beyond_dataset)


def _more_for_suite(verdict: Verdict, candidate: Evaluation, options: TaskOptions) -> Advice | None:
    """Advise on the first suite that is undecided, by changing only that suite's settings."""
    name = next(name for name, suite in verdict.suites.items() if suite.outcome != "pass")
    titles = [suite.title for suite in options.suites]
    if name not in titles:  # two saved evaluations are compared, and their suites' files are not known
        return None
    index = titles.index(name)
    suite = options.suites[index]
    if suite.source_log:
        alone = TaskOptions()
        more = Advice("Run lm-eval on more documents.", {"source_log": "FILE", "candidate_log": "FILE"})
    else:
        alone = TaskOptions(**suite.only(QuestionOptions).to_values(), fidelity_texts=options.fidelity_texts)
        more = Advice("Put these and further ones into FILE.", {"dataset": "FILE"})
    advice = more_evidence(verdict.suites[name], candidate.suites[name], alone, more)
    if advice is None:
        return None
    reason = f"In {name}: {advice.reason}"
    if "fidelity_texts" in advice.changes:
        return Advice(reason, advice.changes)
    suites = list(options.suite or [])
    suites[index] = suites[index] | {"name": name} | advice.changes
    return Advice(reason, {"suite": suites})


def _more_replies(verdict: Verdict, candidate: Evaluation, options: TaskOptions) -> Advice | None:
    """Advise on a verdict without labels."""
    assert verdict.policy
    on_replies = verdict.divergences.get(REPLIES)
    if on_replies is None:
        return Advice("KL needs both models to read the same replies, on servers that have /tokenize.", {})
    kls = [divergence.kl.value for divergence in verdict.divergences.values()]
    if max(kls) >= verdict.policy.max_kl or 100 * on_replies.top1.value <= verdict.policy.min_agreement:
        return None
    undecided = {check.name for check in verdict.checks if check.outcome != "pass" and not check.suite}
    if undecided == {"KL on other text"}:
        return _more_texts(verdict, options)
    num_asked = candidate.total // candidate.protocol.trials
    is_only_unread = all(name.startswith(("KL on ", AGREEMENT)) for name in undecided)
    if is_only_unread and on_replies.texts < min(num_asked, MAX_FIDELITY_TEXTS):
        changes = {"fidelity_texts": min(4 * on_replies.texts, MAX_FIDELITY_TEXTS)}
        return Advice(
            "The candidate is within its limits, but too few replies were read to prove that.", changes
        )
    reason = "Too few prompts were asked to decide."
    if options.num_questions == num_asked:
        return Advice(reason, {"num_questions": 4 * num_asked})
    return Advice(f"{reason} Put these and further ones into FILE.", {"dataset": "FILE"})


def _more_texts(verdict: Verdict, options: TaskOptions) -> Advice | None:
    undecided = {
        kind: divergence.texts
        for kind, divergence in verdict.divergences.items()
        if verdict.outcome_of(f"KL on {kind}") == "inconclusive"
    }
    texts = min(undecided.values())
    if texts < (options.fidelity_texts or 0) or texts >= MAX_FIDELITY_TEXTS:  # there are no more
        return None
    reason = "KL is under its limit, but too few texts were read to prove that."
    changes: dict[str, Any] = {"fidelity_texts": min(4 * texts, MAX_FIDELITY_TEXTS)}
    if undecided.get("other text", 0) >= DEFAULT_FIDELITY_TEXTS and not options.other_text:
        return Advice(f"{reason} Put more passages into FILE.", changes | {"other_text": "FILE"})
    return Advice(reason, changes)


def _more_questions(
    verdict: Verdict, candidate: Evaluation, options: TaskOptions, beyond_dataset: Advice | None
) -> Advice | None:
    num_asked = candidate.total // candidate.protocol.trials
    if not verdict.more_questions:
        return None
    reason = "The drop is within the margin, but too few questions were asked to prove that."
    is_sglang = candidate.protocol.name == "sglang"  # which asks only some unless it is told a number
    if options.num_questions == num_asked or (is_sglang and not options.num_questions):
        wanted = 50 * math.ceil((num_asked + HEADROOM * verdict.more_questions) / 50)
        return Advice(reason, {"num_questions": wanted if wanted <= 1000 or is_sglang else None})
    if verdict.more_questions > HOPELESS_GROWTH * num_asked:
        return None
    if options.temperature and options.trials < MAX_TRIALS and not beyond_dataset:
        changes = {"trials": min(4 * options.trials, MAX_TRIALS)}
        return Advice(f"{reason} More trials narrow the bounds too.", changes)
    return Advice(f"{reason} {beyond_dataset.reason}", beyond_dataset.changes) if beyond_dataset else None
