"""The gate's checks. Each holds one measurement against its limit, and says in words what it found."""

from collections.abc import Iterator

from pydantic import BaseModel

from nibbleflow.evaluate.comparison import Comparison, Outcome, compare_with_limit, in_points
from nibbleflow.evaluate.fidelity import Divergence, Fidelity
from nibbleflow.evaluate.options import GateOptions
from nibbleflow.evaluate.reply_changes import ReplyChanges, ShareChange
from nibbleflow.evaluate.statistics import Estimate

ACCURACY = "accuracy against "  # begins the name of each accuracy check
LENGTH = "length"
CUT_OFFS = "cut-offs"
REPETITION = "repetition"
AGREEMENT = "top-token agreement"
PROVED_MULTIPLE = 2
MAX_REFERENCE_TRUNCATION = (
    50  # with a greater percentage of the reference's answers cut off, accuracy says little
)


class Check(BaseModel):
    """The outcome of one of the gate's checks."""

    name: str
    outcome: Outcome
    reason: str
    suite: str | None = None  # unless it is a check of the main data set

    def in_suite(self, suite: str) -> "Check":
        """Return this check as it is listed among those of all suites."""
        return Check(
            name=f"{suite}: {self.name}",
            outcome=self.outcome,
            reason=f"in {suite}, {self.reason}",
            suite=suite,
        )


def accuracy_check(reference_name: str, comparison: Comparison, options: GateOptions) -> Check:
    """Pass if the drop is proved to be within the margin, and fail if it is proved to be beyond."""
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


def fidelity_checks(
    source_name: str, measured: Fidelity, options: GateOptions, has_labels: bool
) -> Iterator[Check]:
    """Yield a check for each kind of text, or an inconclusive one if KL was not measured."""
    if measured.unmeasured_reason:
        remedy = "; --fidelity-texts 0 judges without it" if has_labels else ""
        reason = f"KL was not measured, because {measured.unmeasured_reason}{remedy}"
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


def truncation_check(source_name: str, cut_off: ShareChange, options: GateOptions) -> Check:
    """Fail only on a proved rise in cut-off answers, because what they cost is in the accuracy already."""
    reason = (
        f"{cut_off.candidate:.1f}% of answers were cut off, and {cut_off.reference:.1f}% of {source_name}'s"
    )
    outcome: Outcome = "pass"
    if cut_off.rise.low > options.max_truncated:
        outcome = "fail"
        reason += f": a rise of over {options.max_truncated:g} points"
    elif cut_off.reference > MAX_REFERENCE_TRUNCATION and options.margin < 100:
        outcome = "inconclusive"
        reason += ": accuracy says little until --max-new-tokens is raised"
    elif cut_off.rise.value > options.max_truncated:
        reason += f": too few answers to prove a rise of over {options.max_truncated:g} points"
    return Check(name="truncation", outcome=outcome, reason=reason)


def agreement_check(source_name: str, divergence: Divergence, options: GateOptions) -> Check:
    """Pass if the two models are proved to have the same top token often enough, in the source's replies."""
    agreement = in_points(divergence.top1)
    shortfall = Estimate(value=-agreement.value, low=-agreement.high, high=-agreement.low)
    outcome = compare_with_limit(shortfall, -options.min_agreement)
    relation = {"pass": "above", "fail": "below", "inconclusive": "across"}[outcome]
    reason = (
        f"its top token is {source_name}'s at {agreement.value:.1f}% of the replies' positions "
        f"({agreement.low:.1f} to {agreement.high:.1f}), {relation} the limit of {options.min_agreement:g}%"
    )
    return Check(name=AGREEMENT, outcome=outcome, reason=reason)


def reply_checks(source_name: str, changes: ReplyChanges, options: GateOptions) -> Iterator[Check]:
    """Yield the checks of the replies' length, and of the shares that are cut off or repeat themselves."""
    length = changes.length
    direction = "longer" if length.value >= 0 else "shorter"
    size = length if length.value >= 0 else Estimate(value=-length.value, low=-length.high, high=-length.low)
    finding = (
        f"replies are {size.value:.1f}% {direction} than {source_name}'s ({size.low:.1f} to {size.high:.1f})"
    )
    yield _change_check(LENGTH, finding, size, options.max_length_change, "%")
    shares = [
        (CUT_OFFS, "were cut off", changes.cut_off, options.max_truncated),
        (REPETITION, "repeat themselves", changes.repeating, options.max_repeating),
    ]
    for name, fault, share, limit in shares:
        rise = share.rise
        finding = (
            f"{share.candidate:.1f}% of replies {fault}, and {share.reference:.1f}% of {source_name}'s: "
            f"a rise of {rise.value:.1f} ({rise.low:.1f} to {rise.high:.1f})"
        )
        yield _change_check(name, finding, rise, limit, " points")


def _change_check(name: str, finding: str, change: Estimate, limit: float, unit: str) -> Check:
    """Pass a change that is measured within its limit, and proved to be within twice that.

    Two sound models write different replies, so proof of the limit itself would take thousands of prompts.
    """
    outcome: Outcome = "pass"
    relation = "measured within"
    if change.low > limit:
        outcome = "fail"
        relation = "beyond"
    elif change.value > limit:
        outcome = "inconclusive"
        relation = "perhaps beyond"
    elif change.high > PROVED_MULTIPLE * limit:
        outcome = "inconclusive"
        relation = "on too few prompts to rule out twice"
    return Check(name=name, outcome=outcome, reason=f"{finding}, {relation} the limit of {limit:g}{unit}")
