"""Decides whether a candidate may be promoted."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Literal

from pydantic import BaseModel

from nibbleflow.checkpoint.tokenizer_identity import identity_difference
from nibbleflow.evaluate import fidelity
from nibbleflow.evaluate.evaluation import Evaluation, require_comparable
from nibbleflow.evaluate.options import GateOptions
from nibbleflow.evaluate.statistics import Estimate, PairedCounts, exact_p_value

Outcome = Literal["pass", "fail", "inconclusive"]
MAX_REFERENCE_TRUNCATION = 0.5  # with more of the reference's answers cut off, accuracy says little


class Check(BaseModel):
    """The outcome of one of the gate's checks."""

    name: str
    outcome: Outcome
    reason: str


class Comparison(BaseModel):
    """A candidate's accuracy against one reference's, question by question."""

    drop: Estimate  # in points; each bound is one-sided
    lost: int
    gained: int
    p_value: float
    more_questions: int | None = None  # how many more would decide an inconclusive comparison


class Verdict(BaseModel):
    """The gate's decision on a candidate, with the checks behind it."""

    outcome: Outcome
    reason: str
    drop: float  # from the source, in points of accuracy; negative when the candidate is better
    margin: float
    warning: str | None = None
    more_questions: int | None = None
    # The remaining fields are absent from results of format version 1.
    policy: GateOptions | None = None  # the limits that were applied
    checks: list[Check] = []
    comparisons: dict[str, Comparison] = {}  # by the name of the reference
    divergences: dict[str, fidelity.Divergence] = {}  # by kind of text

    @property
    def kl(self) -> float | None:
        """The mean KL over the kinds of text, if any was measured."""
        values = [divergence.kl.value for divergence in self.divergences.values()]
        return sum(values) / len(values) if values else None


def judge(
    candidate: Evaluation,
    references: dict[str, Evaluation],
    options: GateOptions,
    with_fidelity: bool = True,
    warnings: tuple[str, ...] = (),
) -> Verdict:
    """Judge a candidate's accuracy against each reference, and its fidelity and truncation against the first.

    The keys of `references` are what the verdict calls them.
    """
    for reference in references.values():
        require_comparable(reference.conditions, candidate.conditions)
    source_name, source = next(iter(references.items()))
    comparisons = {name: _compare(reference, candidate, options) for name, reference in references.items()}
    measured = fidelity.measure_fidelity(source.probe, candidate.probe, options.confidence)

    accuracy_checks = [_accuracy_check(name, comparison, options) for name, comparison in comparisons.items()]
    checks = list(accuracy_checks)
    difference = identity_difference(source.tokenizer, candidate.tokenizer)
    if difference or measured.tokenizers_differ:
        reason = f"its tokenizer differs from {source_name}'s: {difference or measured.unmeasured_reason}"
        checks.append(Check(name="tokenizer", outcome="fail", reason=reason))
    elif with_fidelity:
        checks += _fidelity_checks(source_name, measured, options)
    checks.append(_truncation_check(source_name, source, candidate, options))

    outcome = _worst_outcome(checks)
    if outcome == "pass":
        deciding_checks = accuracy_checks
    else:
        deciding_checks = [check for check in checks if check.outcome == outcome]
    deciding_comparisons = [
        comparison
        for comparison, check in zip(comparisons.values(), accuracy_checks, strict=True)
        if check.outcome == outcome
    ]
    all_warnings = [*warnings, *_warnings(source_name, source, candidate, measured, options, with_fidelity)]
    return Verdict(
        outcome=outcome,
        reason="; ".join(check.reason for check in deciding_checks),
        drop=comparisons[source_name].drop.value,
        margin=options.margin,
        warning=" ".join(all_warnings) or None,
        more_questions=_more_questions(deciding_comparisons),
        policy=options.only(GateOptions),
        checks=checks,
        comparisons=comparisons,
        divergences=measured.kinds,
    )


def compare_with_limit(estimate: Estimate, limit: float) -> Outcome:
    """Pass if the whole interval is within the limit, and fail if all of it is beyond."""
    if estimate.high <= limit:
        return "pass"
    if estimate.low > limit:
        return "fail"
    return "inconclusive"


def _worst_outcome(checks: list[Check]) -> Outcome:
    outcomes = {check.outcome for check in checks}
    if "fail" in outcomes:
        return "fail"
    if "inconclusive" in outcomes:
        return "inconclusive"
    return "pass"


def _more_questions(comparisons: list[Comparison]) -> int | None:
    """Return how many more questions would decide all of the comparisons, or None if no number would."""
    counts = []
    for comparison in comparisons:
        if not comparison.more_questions:
            return None
        counts.append(comparison.more_questions)
    return max(counts, default=None)


def _differences(left: Evaluation, right: Evaluation, field: Literal["correct", "truncated"]) -> list[float]:
    """Return left minus right for each question, in the mean of one field of its answers."""
    left_means = left.mean_by_question(attrgetter(field))
    right_means = right.mean_by_question(attrgetter(field))
    return [left_mean - right_mean for left_mean, right_mean in zip(left_means, right_means, strict=True)]


def _in_points(estimate: Estimate) -> Estimate:
    return Estimate(**{name: round(100 * value, 9) for name, value in estimate})


def _compare(reference: Evaluation, candidate: Evaluation, options: GateOptions) -> Comparison:
    drops = _differences(reference, candidate, "correct")
    counts = PairedCounts.from_drops(drops)
    lost = sum(question_drop > 0 for question_drop in drops)
    gained = sum(question_drop < 0 for question_drop in drops)
    drop = _in_points(counts.drop(options.confidence))
    more_questions = None
    if compare_with_limit(drop, options.margin) == "inconclusive":
        more_questions = counts.more_questions_to_decide(options.margin / 100, options.confidence)
    return Comparison(
        drop=drop,
        lost=lost,
        gained=gained,
        p_value=exact_p_value(lost, gained),
        more_questions=more_questions,
    )


def _accuracy_check(reference_name: str, comparison: Comparison, options: GateOptions) -> Check:
    drop = comparison.drop
    change = "level with"
    if drop.value:
        direction = "below" if drop.value > 0 else "above"
        change = f"{abs(drop.value):.1f} points {direction}"

    outcome = compare_with_limit(drop, options.margin)
    margin = f"the {options.margin:g}-point margin"
    if outcome == "pass":
        bound = f"and the drop is at most {drop.high:.1f}, within {margin}"
    elif outcome == "fail":
        bound = f"and the drop is at least {drop.low:.1f}, beyond {margin}"
    else:
        remedy = "no number of questions is likely to decide it"
        if comparison.more_questions:
            remedy = f"about {comparison.more_questions:,} more questions would decide it"
        bound = f"but the drop may be {drop.low:.1f} to {drop.high:.1f}, across {margin}: {remedy}"
    return Check(
        name=f"accuracy against {reference_name}",
        outcome=outcome,
        reason=f"accuracy is {change} {reference_name}'s, {bound}",
    )


def _fidelity_checks(source_name: str, measured: fidelity.Fidelity, options: GateOptions) -> Iterator[Check]:
    """Yield a check for each kind of text, or an inconclusive one if KL was not measured."""
    if measured.unmeasured_reason:
        reason = (
            f"KL was not measured, because {measured.unmeasured_reason}; --fidelity-texts 0 judges without it"
        )
        yield Check(name="KL", outcome="inconclusive", reason=reason)
    limit = f"the limit of {options.max_kl:g}"
    conclusions = {
        "pass": f"within {limit}",
        "fail": f"beyond {limit}",
        "inconclusive": f"across {limit}: more --fidelity-texts would narrow it",
    }
    for kind, divergence in measured.kinds.items():
        kl = divergence.kl
        outcome = compare_with_limit(kl, options.max_kl)
        interval = f"{kl.low:.3f} to {kl.high:.3f}"
        reason = f"KL from {source_name} on {kind} is {kl.value:.3f} ({interval}), {conclusions[outcome]}"
        if divergence.is_unrelated:
            outcome = "fail"
            reason = f"its top token is {source_name}'s on only {divergence.top1.value:.0%} of {kind}"
        yield Check(name=f"KL on {kind}", outcome=outcome, reason=reason)


def _truncation_check(
    source_name: str, source: Evaluation, candidate: Evaluation, options: GateOptions
) -> Check:
    """Fail only on a proved rise in cut-off answers, because what they cost is in the accuracy already."""
    rises = _differences(candidate, source, "truncated")
    rise = _in_points(PairedCounts.from_drops(rises).drop(options.confidence))
    candidate_rate = candidate.truncated / candidate.total
    source_rate = source.truncated / source.total
    reason = f"{candidate_rate:.1%} of answers were cut off, and {source_rate:.1%} of {source_name}'s"
    outcome: Outcome = "pass"
    if rise.low > options.max_truncated:
        outcome = "fail"
        reason += f": a rise of over {options.max_truncated:g} points"
    elif source_rate > MAX_REFERENCE_TRUNCATION and options.margin < 100:
        outcome = "inconclusive"
        reason += ": accuracy says little until --max-new-tokens is raised"
    elif rise.value > options.max_truncated:
        reason += f": too few answers to prove a rise of over {options.max_truncated:g} points"
    return Check(name="truncation", outcome=outcome, reason=reason)


def _warnings(
    source_name: str,
    source: Evaluation,
    candidate: Evaluation,
    measured: fidelity.Fidelity,
    options: GateOptions,
    with_fidelity: bool,
) -> Iterator[str]:
    """Yield a sentence for each reason why the verdict says less than it seems to."""
    yield from dict.fromkeys(source.warnings + candidate.warnings)
    if source.num_repeats:
        yield f"Questions were asked again {source.num_repeats:,} times, and each counts once."
    if measured.texts_left_out:
        yield (
            f"KL leaves out {measured.texts_left_out} of the texts, which only one side read, "
            "or which the two split into different tokens."
        )
    if 100 * source.correct <= options.margin * source.total:
        yield f"With {source_name} at {source.accuracy:.1%}, no candidate could have failed on accuracy."
    if not with_fidelity:
        yield "Fidelity was not judged."
    if None in (source.weight_version, candidate.weight_version):
        yield "A server named no weight version, so a reload in mid-run would have gone unnoticed."
    coverages = [divergence.coverage for divergence in measured.kinds.values() if divergence.is_understated]
    if coverage := min(coverages, default=0):
        yield f"The top tokens hold only {coverage:.0%} of the probability, so KL is far understated."
