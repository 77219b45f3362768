"""A group-sequential design: the gate looks at its evidence up to three times, at stricter levels.

All looks together pass a candidate at the margin no more often than one look at the user's confidence would.
"""

import math

import numpy as np
from pydantic import BaseModel
from scipy.optimize import brentq
from scipy.special import ndtr, ndtri

FIRST_LOOK_SHARE = 0.5  # of the chance of a false pass, so that most releases need no second look
MIN_GROWTH_FOR_THREE_LOOKS = 4
GRID_POINTS = 600
GRID_DEVIATIONS = 8


class Look(BaseModel):
    """One decision of the accuracy check."""

    questions: int  # that have been asked by then, in all
    confidence: float  # of its one-sided bounds


def plan_looks(num_questions: int, num_reserve: int, confidence: float) -> list[Look]:
    """Fix the looks from the numbers of questions alone, before any answer is seen."""
    if not num_reserve:
        return [Look(questions=num_questions, confidence=confidence)]
    total = num_questions + num_reserve
    sizes = [num_questions, total]
    if total >= MIN_GROWTH_FOR_THREE_LOOKS * num_questions:
        sizes.insert(1, round(math.sqrt(num_questions * total)))
    alpha = 1 - confidence
    first_z = float(ndtri(1 - FIRST_LOOK_SHARE * alpha))

    def excess(later_z: float) -> float:
        return _crossing_probability(sizes, [first_z] + [later_z] * (len(sizes) - 1)) - alpha

    later_z = brentq(excess, ndtri(confidence) - 1, GRID_DEVIATIONS)
    # Rounded up, which errs on the safe side.
    levels = [math.ceil(round(1e6 * ndtr(z), 3)) / 1e6 for z in [first_z] + [later_z] * (len(sizes) - 1)]
    return [
        Look(questions=size, confidence=min(level, 1 - 1e-12))
        for size, level in zip(sizes, levels, strict=True)
    ]


def _crossing_probability(sizes: list[int], boundaries: list[float]) -> float:
    """Return the chance that a sum of standard normal values is above its boundary at any look.

    The density of the sums that have not crossed yet is carried from look to look on a grid.
    """
    sums = np.zeros(1)
    mass = np.ones(1)
    previous_size = 0
    for size, z in zip(sizes, boundaries, strict=True):
        edges = np.linspace(-GRID_DEVIATIONS, z, GRID_POINTS) * math.sqrt(size)
        below = ndtr((edges[:, None] - sums) / math.sqrt(size - previous_size)) @ mass
        mass = np.diff(below)
        sums = (edges[1:] + edges[:-1]) / 2
        previous_size = size
    return float(1 - mass.sum())
