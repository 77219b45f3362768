"""The report on a judgement: one HTML file that needs nothing else."""

from typing import Any, NamedTuple

from nibbleflow.evaluate.evaluation import Answer, Evaluation
from nibbleflow.evaluate.pages import Axis, render
from nibbleflow.evaluate.results import Judgement, Rows

MOST_FLIPS = 150  # of each direction, against each reference


class Flip(NamedTuple):
    number: int
    before: Answer
    after: Answer


def report_page(judgement: Judgement, title: str, facts: Rows) -> str:
    verdict = judgement.verdict
    drops = [
        end
        for comparison in verdict.comparisons.values()
        for end in (comparison.drop.low, comparison.drop.high)
    ]
    kls = [divergence.kl.high for divergence in verdict.divergences.values()]
    return render(
        "report.html",
        title=title,
        facts=facts,
        judgement=judgement,
        verdict=verdict,
        outcomes={check.name: check.outcome for check in verdict.checks},
        runs=judgement.references | {"the candidate": judgement.candidate},
        drop_axis=Axis.covering([0, verdict.margin, *drops]),
        kl_axis=Axis.covering([0, verdict.policy.max_kl if verdict.policy else 0, *kls]),
        layer_axes={
            part: Axis.covering([0, *(100 * error for error in errors)])
            for part, errors in judgement.layer_errors.items()
        },
        flips={name: _flips(run, judgement.candidate) for name, run in judgement.references.items()},
        most_flips=MOST_FLIPS,
    )


def _flips(reference: Evaluation, candidate: Evaluation) -> dict[str, Any]:
    pairs = enumerate(zip(reference.answers, candidate.answers, strict=True))
    flips = [Flip(at // candidate.protocol.trials + 1, *pair) for at, pair in pairs]
    return {
        "Lost": [flip for flip in flips if flip.before.correct > flip.after.correct],
        "Gained": [flip for flip in flips if flip.before.correct < flip.after.correct],
    }
