"""Decides whether a candidate may be promoted."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from pydantic import BaseModel

from nibbleflow.checkpoint.tokenizer_identity import identity_difference
from nibbleflow.evaluate import fidelity
from nibbleflow.evaluate.checks import (
    ACCURACY,
    AGREEMENT,
    MAX_REFERENCE_TRUNCATION,
    Check,
    accuracy_check,
    agreement_check,
    fidelity_checks,
    reply_checks,
    truncation_check,
)
from nibbleflow.evaluate.comparison import Comparison, EvaluationPair, Outcome, compare
from nibbleflow.evaluate.evaluation import LM_EVAL, Evaluation, Precision, require_comparable
from nibbleflow.evaluate.options import GateOptions
from nibbleflow.evaluate.reply_changes import ReplyChanges, measure_changes, share_change
from nibbleflow.evaluate.sequential import Look, plan_looks


class ReserveEvidence(NamedTuple):
    """A reserve's name and looks, and the answers to its questions so far."""

    name: str
    looks: list[Look]
    pairs: dict[str, list[EvaluationPair]]  # by the name of the reference, one for each further look


class Verdict(BaseModel):
    """The gate's decision on a candidate, with the checks behind it."""

    outcome: Outcome
    reason: str
    drop: float | None  # from the source, in points of accuracy; negative if better, and None without labels
    margin: float
    warning: str | None = None
    more_questions: int | None = None
    # The remaining fields are absent from results of format version 1.
    policy: GateOptions | None = None  # the limits that were applied
    checks: list[Check] = []  # those of the suites too
    comparisons: dict[str, Comparison] = {}  # by the name of the reference
    divergences: dict[str, fidelity.Divergence] = {}  # by kind of text
    precision: Precision | None = None  # at which the candidate was served, and so the verdict holds
    reserve: str | None = None  # its name, whether or not it was needed
    looks: list[Look] = []  # as they were fixed beforehand, if there is a reserve
    next_command: str | None = None  # what to try, unless it is a pass
    next_reason: str | None = None
    replies: ReplyChanges | None = None  # measured only without labels
    suites: dict[str, "Verdict"] = {}  # on each further suite alone, by its name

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
    suite_margins: Mapping[str, float] | None = None,
) -> Verdict:
    """Judge a candidate's accuracy against each reference, and all else against the first.

    The keys of `references` are what the verdict calls them. Each suite is judged in the same way. A pass
    needs every check to pass, so more suites cannot make a false pass likelier.
    """
    source = next(iter(references.values()))
    require_comparable(source.conditions, candidate.conditions)
    verdict = _judge_alone(candidate, references, options, with_fidelity, reserve)
    all_warnings = [*warnings, verdict.warning, *_run_warnings(source, candidate, with_fidelity)]
    passes = [verdict.reason]
    for name, answers in candidate.suites.items():
        margin = (suite_margins or {}).get(name, options.margin)
        suite = _judge_alone(
            answers,
            {role: each.suites[name] for role, each in references.items() if name in each.suites},
            replace(options.only(GateOptions), margin=margin),
            with_fidelity=source.suites[name].probe is not None,
        )
        verdict.suites[name] = suite
        verdict.checks += [check.in_suite(name) for check in suite.checks]
        passes.append(f"{name} passes too")
        if suite.warning:
            all_warnings.append(f"In {name}: {suite.warning}")
    verdict.outcome = _worst_outcome(verdict.checks)
    verdict.reason = (
        "; ".join(passes) if verdict.outcome == "pass" else _reasons(verdict.checks, verdict.outcome)
    )
    verdict.warning = " ".join(filter(None, all_warnings)) or None
    return verdict


def _judge_alone(
    candidate: Evaluation,
    references: dict[str, Evaluation],
    options: GateOptions,
    with_fidelity: bool,
    reserve: ReserveEvidence | None = None,
) -> Verdict:
    """Judge the answers to one data set."""
    source_name, source = next(iter(references.items()))
    comparisons = _compare_accuracy(candidate, references, options, reserve) if source.has_labels else {}
    checks = [accuracy_check(name, comparison, options) for name, comparison in comparisons.items()]
    outcomes = [check.outcome for check in checks]

    measured = fidelity.measure_fidelity(source.probe, candidate.probe, options.confidence)
    difference = identity_difference(source.tokenizer, candidate.tokenizer)
    if difference or measured.tokenizers_differ:
        reason = f"its tokenizer differs from {source_name}'s: {difference or measured.unmeasured_reason}"
        checks.append(Check(name="tokenizer", outcome="fail", reason=reason))
    elif with_fidelity:
        checks += fidelity_checks(source_name, measured, options, source.has_labels)
        if on_replies := measured.kinds.get(fidelity.REPLIES):
            checks.append(agreement_check(source_name, on_replies, options))

    replies = None
    if not source.has_labels:
        replies = measure_changes(source, candidate, options.confidence)
        checks += reply_checks(source_name, replies, options)
    elif source.engine != LM_EVAL:  # whose logs do not say what was cut off
        cut_off = share_change(source, candidate, lambda answer: answer.truncated, options.confidence)
        checks.append(truncation_check(source_name, cut_off, options))

    outcome = _worst_outcome(checks)
    deciding_checks = checks
    if outcome == "pass":
        proofs = (ACCURACY, f"KL on {fidelity.REPLIES}", AGREEMENT)
        deciding_checks = [check for check in checks if check.name.startswith(proofs)] or checks
    deciding_comparisons = [
        comparison
        for comparison, its_outcome in zip(comparisons.values(), outcomes, strict=True)
        if its_outcome == outcome
    ]
    warnings = list(_data_warnings(source_name, source, candidate, measured, options))
    if reserve and any(reserve.pairs.values()):
        warnings.append(
            f"The model may have trained on the reserve, {reserve.name}, "
            "so its drop there may differ from that on new questions."
        )
    return Verdict(
        outcome=outcome,
        reason=_reasons(deciding_checks, outcome),
        drop=comparisons[source_name].drop.value if comparisons else None,
        margin=options.margin,
        warning=" ".join(warnings) or None,
        more_questions=_more_questions(deciding_comparisons),
        policy=options.only(GateOptions),
        checks=checks,
        comparisons=comparisons,
        divergences=measured.kinds,
        precision=candidate.precision,
        reserve=reserve.name if reserve else None,
        looks=reserve.looks if reserve else [],
        replies=replies,
    )


def _compare_accuracy(
    candidate: Evaluation,
    references: dict[str, Evaluation],
    options: GateOptions,
    reserve: ReserveEvidence | None,
) -> dict[str, Comparison]:
    looks = reserve.looks if reserve else plan_looks(candidate.total, 0, options.confidence)
    comparisons = {}
    for name, reference in references.items():
        pairs = [EvaluationPair(reference, candidate), *(reserve.pairs.get(name, []) if reserve else [])]
        for pair in pairs:
            require_comparable(*(side.with_suites({}).conditions for side in pair))
        comparisons[name] = compare(pairs, looks, options.margin)
    return comparisons


def _reasons(checks: list[Check], outcome: Outcome) -> str:
    return "; ".join(check.reason for check in checks if check.outcome == outcome)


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


def _run_warnings(source: Evaluation, candidate: Evaluation, with_fidelity: bool) -> Iterator[str]:
    if not with_fidelity:
        yield "Fidelity was not judged."
    if None in (source.weight_version, candidate.weight_version):
        yield "A server named no weight version, so a reload in mid-run would have gone unnoticed."


def _data_warnings(
    source_name: str,
    source: Evaluation,
    candidate: Evaluation,
    measured: fidelity.Fidelity,
    options: GateOptions,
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
    if source.has_labels and 100 * source.correct <= options.margin * source.total:
        yield f"With {source_name} at {source.accuracy:.1%}, no candidate could have failed on accuracy."
    if not source.has_labels and 100 * source.truncated > MAX_REFERENCE_TRUNCATION * source.total:
        yield f"Most of {source_name}'s replies were cut off, so length says little. Raise --max-new-tokens."
    coverages = [divergence.coverage for divergence in measured.kinds.values() if divergence.is_understated]
    if coverage := min(coverages, default=0):
        yield f"The top tokens hold only {coverage:.0%} of the probability, so KL is far understated."
