"""Decides whether a candidate may be promoted."""

from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel

from nibbleflow.evaluate import fidelity
from nibbleflow.evaluate.evaluation import Evaluation, require_comparable
from nibbleflow.evaluate.options import GateOptions
from nibbleflow.evaluate.statistics import Estimate, Paired, exact_p

Outcome = Literal["pass", "fail", "inconclusive"]
MOSTLY_CUT_OFF = 0.5


class Check(BaseModel):
    name: str
    outcome: Outcome
    reason: str


class Comparison(BaseModel):
    """Of the candidate with one reference, question by question."""

    drop: Estimate  # in points; each bound is one-sided
    lost: int
    gained: int
    p_value: float
    more_questions: int | None = None


class Verdict(BaseModel):
    outcome: Outcome
    reason: str
    drop: float  # from the source, in points of accuracy; negative when the candidate is better
    margin: float
    warning: str | None = None
    more_questions: int | None = None
    policy: GateOptions | None = None  # from here on, absent from results of format version 1
    checks: list[Check] = []
    comparisons: dict[str, Comparison] = {}
    divergences: dict[str, fidelity.Divergence] = {}

    @property
    def kl(self) -> float | None:
        """The mean over the kinds of text."""
        values = [divergence.kl.value for divergence in self.divergences.values()]
        return sum(values) / len(values) if values else None


def judge(
    candidate: Evaluation,
    references: dict[str, Evaluation],
    policy: GateOptions,
    with_fidelity: bool = True,
    warnings: tuple[str, ...] = (),
) -> Verdict:
    """Fidelity and truncation are judged against the first of `references`, and accuracy against each."""
    for reference in references.values():
        require_comparable(reference.conditions, candidate.conditions)
    first, source = next(iter(references.items()))
    comparisons = {name: _compare(reference, candidate, policy) for name, reference in references.items()}
    checks = [_accuracy(name, comparison, policy) for name, comparison in comparisons.items()]
    measured = fidelity.measure(source.probe, candidate.probe, policy.confidence)
    if len({source.tokenizer, candidate.tokenizer} - {None}) > 1 or measured.other_tokens:
        checks.append(Check(name="tokenizer", outcome="fail", reason=f"its tokenizer differs from {first}'s"))
    elif with_fidelity:
        checks += _fidelity(first, measured, policy)
    checks.append(_truncation(first, source, candidate, policy))
    outcome: Outcome = next((o for o in _WORST_FIRST if any(check.outcome == o for check in checks)), "pass")
    deciding = checks[: len(references)] if outcome == "pass" else [c for c in checks if c.outcome == outcome]
    needs = [
        c.more_questions
        for c, check in zip(comparisons.values(), checks, strict=False)
        if check.outcome == outcome
    ]
    notes = [*warnings, *_warnings(first, source, candidate, policy, with_fidelity)]
    if coverage := min(
        (found.coverage for found in measured.kinds.values() if found.is_understated), default=0
    ):
        notes.append(f"The top tokens hold only {coverage:.0%} of the probability, so KL is far understated.")
    return Verdict(
        outcome=outcome,
        reason="; ".join(check.reason for check in deciding),
        drop=comparisons[first].drop.value,
        margin=policy.margin,
        warning=" ".join(notes) or None,
        more_questions=max(filter(None, needs)) if needs and all(needs) else None,
        policy=policy.only(GateOptions),
        checks=checks,
        comparisons=comparisons,
        divergences=measured.kinds,
    )


_WORST_FIRST: tuple[Outcome, ...] = ("fail", "inconclusive")


def against_limit(estimate: Estimate, limit: float) -> Outcome:
    return "pass" if estimate.high <= limit else "fail" if estimate.low > limit else "inconclusive"


def _differences(more: Evaluation, less: Evaluation, field: str) -> list[float]:
    first, second = (run.by_question(lambda answer: getattr(answer, field)) for run in (more, less))
    return [one - other for one, other in zip(first, second, strict=True)]


def _in_points(estimate: Estimate) -> Estimate:
    return Estimate(**{name: round(100 * value, 9) for name, value in estimate})


def _compare(reference: Evaluation, candidate: Evaluation, policy: GateOptions) -> Comparison:
    drops = _differences(reference, candidate, "correct")
    paired = Paired.of(drops)
    lost = sum(d > 0 for d in drops)
    gained = sum(d < 0 for d in drops)
    drop = _in_points(paired.drop(policy.confidence))
    undecided = against_limit(drop, policy.margin) == "inconclusive"
    more = paired.more_to_decide(policy.margin / 100, policy.confidence) if undecided else None
    return Comparison(drop=drop, lost=lost, gained=gained, p_value=exact_p(lost, gained), more_questions=more)


def _accuracy(name: str, comparison: Comparison, policy: GateOptions) -> Check:
    drop = comparison.drop
    margin = f"the {policy.margin:g}-point margin"
    change = (
        f"{abs(drop.value):.1f} points {'below' if drop.value > 0 else 'above'}"
        if drop.value
        else "level with"
    )
    remedy = "no number of questions is likely to decide it"
    if comparison.more_questions:
        remedy = f"about {comparison.more_questions:,} more questions would decide it"
    bound = {
        "pass": f"and the drop is at most {drop.high:.1f}, within {margin}",
        "fail": f"and the drop is at least {drop.low:.1f}, beyond {margin}",
        "inconclusive": f"but the drop may be {drop.low:.1f} to {drop.high:.1f}, across {margin}: {remedy}",
    }[outcome := against_limit(drop, policy.margin)]
    return Check(
        name=f"accuracy against {name}", outcome=outcome, reason=f"accuracy is {change} {name}'s, {bound}"
    )


def _fidelity(name: str, measured: fidelity.Fidelity, policy: GateOptions) -> Iterator[Check]:
    if measured.unmeasured:
        reason = f"KL was not measured, because {measured.unmeasured}; --fidelity-texts 0 judges without it"
        yield Check(name="KL", outcome="inconclusive", reason=reason)
    for kind, divergence in measured.kinds.items():
        kl = divergence.kl
        limit = f"the limit of {policy.max_kl:g}"
        place = {
            "pass": f"within {limit}",
            "fail": f"beyond {limit}",
            "inconclusive": f"across {limit}: more --fidelity-texts would narrow it",
        }[outcome := against_limit(kl, policy.max_kl)]
        reason = f"KL from {name} on {kind} is {kl.value:.3f} ({kl.low:.3f} to {kl.high:.3f}), {place}"
        if divergence.is_unrelated:
            outcome = "fail"
            reason = f"its top token is {name}'s on only {divergence.top1.value:.0%} of {kind}"
        yield Check(name=f"KL on {kind}", outcome=outcome, reason=reason)


def _truncation(name: str, source: Evaluation, candidate: Evaluation, policy: GateOptions) -> Check:
    """It need not prove itself: what cut-off answers cost is in the accuracy already."""
    rise = _in_points(Paired.of(_differences(candidate, source, "truncated")).drop(policy.confidence))
    ours, theirs = (run.truncated / run.total for run in (candidate, source))
    reason = f"{ours:.1%} of answers were cut off, and {theirs:.1%} of {name}'s"
    if rise.low > policy.max_truncated:
        return Check(
            name="truncation",
            outcome="fail",
            reason=f"{reason}: a rise of over {policy.max_truncated:g} points",
        )
    if theirs > MOSTLY_CUT_OFF and policy.margin < 100:
        remedy = "accuracy says little until --max-new-tokens is raised"
        return Check(name="truncation", outcome="inconclusive", reason=f"{reason}: {remedy}")
    if rise.value > policy.max_truncated:
        reason += f": too few answers to prove a rise of over {policy.max_truncated:g} points"
    return Check(name="truncation", outcome="pass", reason=reason)


def _warnings(
    name: str, source: Evaluation, candidate: Evaluation, policy: GateOptions, with_fidelity: bool
) -> Iterator[str]:
    if 100 * source.correct <= policy.margin * source.total:
        yield f"With {name} at {source.accuracy:.1%}, no candidate could have failed on accuracy."
    if not with_fidelity:
        yield "Fidelity was not judged."
    if None in (source.weight_version, candidate.weight_version):
        yield "A server named no weight version, so a reload in mid-run would have gone unnoticed."
