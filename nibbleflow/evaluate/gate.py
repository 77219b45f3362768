"""Decides whether a candidate may be promoted."""

from collections.abc import Iterator
from typing import NamedTuple

from pydantic import BaseModel

from nibbleflow.checkpoint.tokenizer_identity import identity_difference
from nibbleflow.evaluate import fidelity
from nibbleflow.evaluate.comparison import (
    Comparison,
    EvaluationPair,
    Outcome,
    compare,
    compare_with_limit,
    differences,
    in_points,
)
from nibbleflow.evaluate.evaluation import Evaluation, Precision, require_comparable
from nibbleflow.evaluate.options import GateOptions
from nibbleflow.evaluate.sequential import Look, plan_looks
from nibbleflow.evaluate.statistics import PairedCounts

ACCURACY = "accuracy against "  # begins the name of each accuracy check
MAX_REFERENCE_TRUNCATION = 0.5  # with more of the reference's answers cut off, accuracy says little


class Check(BaseModel):
    """The outcome of one of the gate's checks."""

    name: str
    outcome: Outcome
    reason: str


class ReserveEvidence(NamedTuple):
    """A reserve's name and looks, and the answers to its questions so far."""

    name: str
    looks: list[Look]
    pairs: dict[str, list[EvaluationPair]]  # by the name of the reference, one for each further look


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
    precision: Precision | None = None  # at which the candidate was served, and so the verdict holds
    reserve: str | None = None  # its name, whether or not it was needed
    looks: list[Look] = []  # as they were fixed beforehand, if there is a reserve
    next_command: str | None = None  # what to try, unless it is a pass
    next_reason: str | None = None

    @property
    def undecided_references(self) -> list[str]:
        """The references against which more questions could still lead to a pass."""
        undecided = [name for name in self.comparisons if self.outcome_of(ACCURACY + name) == "inconclusive"]
        return undecided if sum(check.outcome != "pass" for check in self.checks) == len(undecided) else []

    def outcome_of(self, check_name: str) -> Outcome | None:
        """Return a check's outcome, or None if it was not made."""
        return next((check.outcome for check in self.checks if check.name == check_name), None)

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
    reserve: ReserveEvidence | None = None,
) -> Verdict:
    """Judge a candidate's accuracy against each reference, and its fidelity and truncation against the first.

    The keys of `references` are what the verdict calls them.
    """
    looks = reserve.looks if reserve else plan_looks(candidate.total, 0, options.confidence)
    comparisons = {}
    for name, reference in references.items():
        pairs = [EvaluationPair(reference, candidate), *(reserve.pairs.get(name, []) if reserve else [])]
        for pair in pairs:
            require_comparable(pair.reference.conditions, pair.candidate.conditions)
        comparisons[name] = compare(pairs, looks, options.margin)
    source_name, source = next(iter(references.items()))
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
    if reserve and any(reserve.pairs.values()):
        all_warnings.append(
            f"The model may have trained on the reserve, {reserve.name}, which can hide some of the drop."
        )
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
        precision=candidate.precision,
        reserve=reserve.name if reserve else None,
        looks=reserve.looks if reserve else [],
    )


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


def _accuracy_check(reference_name: str, comparison: Comparison, options: GateOptions) -> Check:
    drop = comparison.drop
    change = "level with"
    if drop.value:
        direction = "below" if drop.value > 0 else "above"
        change = f"{abs(drop.value):.1f} points {direction}"

    scope = (
        f"with {comparison.reserve.questions:,} questions from the reserve, " if comparison.reserve else ""
    )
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
        name=ACCURACY + reference_name,
        outcome=outcome,
        reason=f"{scope}accuracy is {change} {reference_name}'s, {bound}",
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
    rises = differences(candidate, source, "truncated")
    rise = in_points(PairedCounts.from_drops(rises).drop(options.confidence))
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
