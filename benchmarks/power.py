"""How often the accuracy check passes, fails or cannot tell, by a seeded simulation."""

from collections import Counter
from functools import cache

import numpy as np

from benchmarks.report import print_table
from nibbleflow.evaluate.gate import against_limit
from nibbleflow.evaluate.options import GateOptions
from nibbleflow.evaluate.statistics import Paired

RUNS = 20_000
POLICY = GateOptions()


@cache
def outcome(paired: Paired) -> str:
    return against_limit(paired.drop(POLICY.confidence), POLICY.margin / 100)


def simulate(questions: int, drop: float, flipped: float) -> dict[str, float]:
    """`drop` and `flipped` are shares of all questions: the net loss, and those that change either way."""
    odds = [(flipped + drop) / 2, (flipped - drop) / 2, 1 - flipped]
    counts = np.random.default_rng(0).multinomial(questions, odds, RUNS).tolist()
    seen = Counter(outcome(Paired(questions, lost, gained)) for lost, gained, _ in counts)
    return {name: seen[name] / RUNS for name in ("pass", "inconclusive", "fail")}


def _cell(questions: int, drop: int, flipped: int) -> str:
    if drop > flipped:
        return ""
    shares = simulate(questions, drop / 100, flipped / 100)
    return f"{shares['pass']:.1%} / {shares['fail']:.1%}"


if __name__ == "__main__":
    drops = (0, 1, 3, 6)
    rows = (
        (f"{questions:,}", f"{flipped}%", *(_cell(questions, drop, flipped) for drop in drops))
        for questions in (200, 1319)
        for flipped in (3, 10, 20)
    )
    header = ["Questions", "Answers that flip", *(f"True drop {drop}" for drop in drops)]
    print_table(f"Passes / fails in {RUNS:,} runs", header, rows)
