"""How often the accuracy check passes, fails or cannot tell, by a seeded simulation."""

from collections import Counter
from functools import cache

import numpy as np

from benchmarks.report import print_table
from nibbleflow.evaluate.gate import compare_with_limit
from nibbleflow.evaluate.options import GateOptions
from nibbleflow.evaluate.statistics import PairedCounts

RUNS = 20_000
GATE = GateOptions()


@cache
def outcome(counts: PairedCounts) -> str:
    """Return the outcome of the accuracy check under the default options."""
    return compare_with_limit(counts.drop(GATE.confidence), GATE.margin / 100)


def simulate(questions: int, drop: float, flipped: float) -> dict[str, float]:
    """Return how often each outcome occurs.

    `drop` and `flipped` are fractions of all questions: the net loss, and those that change either way.
    """
    probabilities = [(flipped + drop) / 2, (flipped - drop) / 2, 1 - flipped]
    samples = np.random.default_rng(0).multinomial(questions, probabilities, RUNS).tolist()
    outcomes = Counter(outcome(PairedCounts(questions, lost, gained)) for lost, gained, _ in samples)
    return {name: outcomes[name] / RUNS for name in ("pass", "inconclusive", "fail")}


def _cell(questions: int, drop: int, flipped: int) -> str:
    """Format the rates of passes and fails. `drop` and `flipped` are in percent."""
    if drop > flipped:
        return ""
    rates = simulate(questions, drop / 100, flipped / 100)
    return f"{rates['pass']:.1%} / {rates['fail']:.1%}"


if __name__ == "__main__":
    drops = (0, 1, 3, 6)
    rows = []
    for questions in (200, 1319):
        for flipped in (3, 10, 20):
            cells = [_cell(questions, drop, flipped) for drop in drops]
            rows.append((f"{questions:,}", f"{flipped}%", *cells))
    header = ["Questions", "Answers that flip"] + [f"True drop {drop}" for drop in drops]
    print_table(f"Passes / fails in {RUNS:,} runs", header, rows)
