"""The report on a judgement: one HTML file that needs nothing else."""

from typing import NamedTuple

from nibbleflow.evaluate.evaluation import Answer, Evaluation
from nibbleflow.evaluate.pages import Axis, render
from nibbleflow.evaluate.results import Judgement, LabelledRows

MAX_FLIPS_SHOWN = 150  # of each direction, against each reference


class Flip(NamedTuple):
    """A question that only one of the two models answered correctly."""

    question_number: int  # from 1
    reference: Answer
    candidate: Answer


def report_page(judgement: Judgement, title: str, facts: LabelledRows) -> str:
    """Render the report. `facts` are labelled rows that describe the models and the task."""
    verdict = judgement.verdict
    drop_bounds = []
    for comparison in verdict.comparisons.values():
        drop_bounds += [comparison.drop.low, comparison.drop.high]
        if comparison.reserve:
            drop_bounds += [comparison.reserve.drop_without.low, comparison.reserve.drop_without.high]
    w4a4 = judgement.w4a4.kinds if judgement.w4a4 else {}
    kl_bounds = [divergence.kl.high for divergence in (*verdict.divergences.values(), *w4a4.values())]
    repair = judgement.repair
    repair_bounds = [repair.kl_limit, *(step.kl.high for step in repair.steps)] if repair else []
    max_kl = verdict.policy.max_kl if verdict.policy else 0
    layer_axes = {}
    for part, errors in judgement.layer_errors.items():
        percentages = [100 * error for error in errors]
        layer_axes[part] = Axis.covering([0, *percentages])
    flips = {name: _flips(reference, judgement.candidate) for name, reference in judgement.references.items()}
    return render(
        "report.html",
        title=title,
        facts=facts,
        judgement=judgement,
        verdict=verdict,
        outcomes={check.name: check.outcome for check in verdict.checks},
        evaluations=judgement.references | {"the candidate": judgement.candidate},
        drop_axis=Axis.covering([0, verdict.margin, *drop_bounds]),
        kl_axis=Axis.covering([0, max_kl, *kl_bounds]),
        w4a4=w4a4,
        repair_axis=Axis.covering([0, *repair_bounds]),
        layer_axes=layer_axes,
        flips=flips,
        max_flips_shown=MAX_FLIPS_SHOWN,
    )


def _flips(reference: Evaluation, candidate: Evaluation) -> dict[str, list[Flip]]:
    """List the answers that the candidate lost, and those that it gained."""
    lost = []
    gained = []
    pairs = zip(reference.answers, candidate.answers, strict=True)
    for index, (reference_answer, candidate_answer) in enumerate(pairs):
        flip = Flip(index // candidate.protocol.trials + 1, reference_answer, candidate_answer)
        if reference_answer.correct and not candidate_answer.correct:
            lost.append(flip)
        elif candidate_answer.correct and not reference_answer.correct:
            gained.append(flip)
    return {"Lost": lost, "Gained": gained}
