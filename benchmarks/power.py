"""How often the accuracy check passes, fails or cannot tell, by a seeded simulation."""

from collections import Counter
from functools import cache

import numpy as np

from benchmarks.report import print_table
from nibbleflow.evaluate.comparison import compare_with_limit
from nibbleflow.evaluate.options import GateOptions
from nibbleflow.evaluate.sequential import plan_looks
from nibbleflow.evaluate.statistics import PairedCounts

RUNS = 20_000
GSM8K_RESERVE = 7473 - 8  # less the shots
GATE = GateOptions()


@cache
def outcome(counts: PairedCounts, confidence: float) -> str:
    """Return the outcome of the accuracy check under the default margin."""
    return compare_with_limit(counts.drop(confidence), GATE.margin / 100)


def simulate(
    questions: int, drop: float, flipped: float, reserve: int = 0, runs: int = RUNS
) -> dict[str, float]:
    """Return how often each outcome occurs, and the mean number of questions that were asked.

    `drop` and `flipped` are fractions of all questions: the net loss, and those that change either way.
    """
    looks = plan_looks(questions, reserve, GATE.confidence)
    probabilities = [(flipped + drop) / 2, (flipped - drop) / 2, 1 - flipped]
    rng = np.random.default_rng(0)
    added = np.diff([0, *(look.questions for look in looks)])
    samples = np.stack([rng.multinomial(count, probabilities, runs) for count in added], axis=1).cumsum(
        axis=1
    )
    totals = Counter()
    for run in samples.tolist():
        for look, (lost, gained, _) in zip(looks, run, strict=True):
            result = outcome(PairedCounts(look.questions, lost, gained), look.confidence)
            if result != "inconclusive":
                break
        totals.update({result: 1, "questions": look.questions})
    return {name: totals[name] / runs for name in ("pass", "inconclusive", "fail", "questions")}


def _cell(questions: int, reserve: int, drop: float, flipped: float) -> str:
    """Format the rates of passes and fails. `drop` and `flipped` are in percent."""
    if drop > flipped:
        return ""
    rates = simulate(questions, drop / 100, flipped / 100, reserve)
    asked = f" ({rates['questions']:,.0f})" if reserve else ""
    return f"{rates['pass']:.1%} / {rates['fail']:.1%}{asked}"


if __name__ == "__main__":
    drops = (0, 1.4, 3, 6)
    rows = []
    for questions, reserve in ((200, 0), (1319, 0), (1319, GSM8K_RESERVE)):
        for flipped in (3, 10, 100 / 6):
            label = f"{questions:,} and {reserve:,} in reserve" if reserve else f"{questions:,}"
            rows.append(
                (label, f"{flipped:.0f}%", *(_cell(questions, reserve, drop, flipped) for drop in drops))
            )
    header = ["Questions", "Answers that flip"] + [f"True drop {drop}" for drop in drops]
    print_table(f"Passes / fails (mean questions asked) in {RUNS:,} runs", header, rows)
