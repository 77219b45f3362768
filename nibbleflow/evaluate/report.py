"""The report on a judgement: one HTML file that needs nothing else."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from nibbleflow.evaluate.checks import AGREEMENT, CUT_OFFS, LENGTH, REPETITION
from nibbleflow.evaluate.comparison import Outcome, in_points
from nibbleflow.evaluate.evaluation import Answer, Evaluation
from nibbleflow.evaluate.fidelity import REPLIES
from nibbleflow.evaluate.gate import Verdict
from nibbleflow.evaluate.pages import Axis, render
from nibbleflow.evaluate.reply_changes import is_repeating
from nibbleflow.evaluate.results import SOURCE, Judgement, LabelledRows
from nibbleflow.evaluate.statistics import Estimate

MAX_FLIPS_SHOWN = 150  # of each direction, against each reference


class Heading(NamedTuple):
    """What a report is about, when it was judged, and the command that repeats that."""

    title: str
    time: datetime
    command: str | None


class Flip(NamedTuple):
    """A question on which the two models' answers differ in a way that matters."""

    question_number: int  # from 1
    reference: Answer
    candidate: Answer


class Range(NamedTuple):
    """A measurement of the replies, with its interval and limits."""

    label: str
    note: str
    estimate: Estimate
    limits: list[float]
    check: str

    @property
    def axis(self) -> Axis:
        """An axis that spans the interval and the limits. Agreement runs up to 100, and changes from 0."""
        anchor = 100 if self.check == AGREEMENT else 0
        return Axis.covering([anchor, self.estimate.low, self.estimate.high, *self.limits])


class Section(NamedTuple):
    """What the report shows of one data set."""

    judgement: Judgement
    references: dict[str, Evaluation]
    outcomes: dict[str, Outcome]  # by the name of the check
    drop_axis: Axis
    kl_axis: Axis
    ranges: list[Range]  # without labels
    flips: dict[str, dict[str, list[Flip]]]  # by the name of the reference, and then by kind


def report_page(
    judgement: Judgement, heading: Heading, facts: LabelledRows, source_name: str = SOURCE
) -> str:
    """Render the report. `facts` are labelled rows that describe the models and the task."""
    repair = judgement.repair
    repair_bounds = [repair.kl_limit, *(step.kl.high for step in repair.steps)] if repair else []
    layer_axes = {}
    for part, errors in judgement.layer_errors.items():
        percentages = [100 * error for error in errors]
        layer_axes[part] = Axis.covering([0, *percentages])
    return render(
        "report.html",
        title=heading.title,
        heading=heading,
        facts=facts,
        judgement=judgement,
        verdict=judgement.verdict,
        main=_section(judgement, source_name),
        suites={name: _section(suite, source_name) for name, suite in judgement.suites.items()},
        repair_axis=Axis.covering([0, *repair_bounds]),
        layer_axes=layer_axes,
        max_flips_shown=MAX_FLIPS_SHOWN,
    )


def _section(judgement: Judgement, source_name: str) -> Section:
    verdict = judgement.verdict
    drop_bounds = []
    for comparison in verdict.comparisons.values():
        drop_bounds += [comparison.drop.low, comparison.drop.high]
        if comparison.reserve:
            drop_bounds += [comparison.reserve.drop_without.low, comparison.reserve.drop_without.high]
    w4a4 = judgement.w4a4.kinds if judgement.w4a4 else {}
    kl_bounds = [divergence.kl.high for divergence in (*verdict.divergences.values(), *w4a4.values())]
    max_kl = verdict.policy.max_kl if verdict.policy else 0
    evaluations = filter(None, (judgement.source, judgement.production))
    references = dict(zip(verdict.comparisons or [source_name], evaluations, strict=False))
    return Section(
        judgement=judgement,
        references=references,
        outcomes={check.name: check.outcome for check in verdict.checks},
        drop_axis=Axis.covering([0, verdict.margin, *drop_bounds]),
        kl_axis=Axis.covering([0, max_kl, *kl_bounds]),
        ranges=list(_reply_ranges(verdict, source_name)),
        flips={name: _flips(reference, judgement.candidate) for name, reference in references.items()},
    )


def _reply_ranges(verdict: Verdict, source_name: str) -> Iterator[Range]:
    changes = verdict.replies
    policy = verdict.policy
    if not (changes and policy):
        return
    if divergence := verdict.divergences.get(REPLIES):
        note = (
            f"The percentage of positions in {divergence.texts} replies. The bar must lie right of the limit."
        )
        yield Range("Same top token", note, in_points(divergence.top1), [policy.min_agreement], AGREEMENT)
    limits = [-policy.max_length_change, policy.max_length_change]
    yield Range(
        "Change in length", f"In percent of {source_name}'s characters.", changes.length, limits, LENGTH
    )
    shares = [
        ("Rise in cut-offs", changes.cut_off, policy.max_truncated, CUT_OFFS),
        ("Rise in repetition", changes.repeating, policy.max_repeating, REPETITION),
    ]
    for label, share, limit, check in shares:
        note = f"In points, from {share.reference:.1f}% of the replies to {share.candidate:.1f}%."
        yield Range(label, note, share.rise, [limit], check)


def _flips(reference: Evaluation, candidate: Evaluation) -> dict[str, list[Flip]]:
    """List the answers that the candidate lost and gained or, without labels, the replies that changed."""
    pairs = zip(reference.answers, candidate.answers, strict=True)
    flips = [Flip(index // candidate.protocol.trials + 1, *pair) for index, pair in enumerate(pairs)]
    if candidate.has_labels:
        return {
            "Lost": [flip for flip in flips if flip.reference.correct and not flip.candidate.correct],
            "Gained": [flip for flip in flips if flip.candidate.correct and not flip.reference.correct],
        }
    kinds: dict[str, list[Flip]] = {"Newly repeating": [], "Newly cut off": [], "Otherwise different": []}
    for flip in flips:
        if is_repeating(flip.candidate) and not is_repeating(flip.reference):
            kinds["Newly repeating"].append(flip)
        elif flip.candidate.truncated and not flip.reference.truncated:
            kinds["Newly cut off"].append(flip)
        elif flip.candidate.output != flip.reference.output:
            kinds["Otherwise different"].append(flip)
    return kinds
