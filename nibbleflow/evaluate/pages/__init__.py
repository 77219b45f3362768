"""HTML templates. Everything that is put into one is escaped."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

_TEMPLATES = Environment(
    loader=PackageLoader(__name__, "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)


class Axis(NamedTuple):
    ticks: list[float]

    @classmethod
    def covering(cls, values: Sequence[float]) -> "Axis":
        low = min(values)
        high = max(values)
        wanted = (high - low or abs(high) or 1) / 4
        power = 10.0 ** math.floor(math.log10(wanted))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= wanted)
        first = math.floor(low / step)
        return cls([round(step * n, 12) for n in range(first, max(math.ceil(high / step), first + 1) + 1)])

    def at(self, value: float) -> float:
        """In percent of the axis."""
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)
