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
    """Fill in one of this folder's templates."""
    return _TEMPLATES.get_template(template).render(values)


class Axis(NamedTuple):
    """A plot's axis, which runs from its first tick to its last."""

    ticks: list[float]

    @classmethod
    def covering(cls, values: Sequence[float]) -> "Axis":
        """Choose round ticks that span the values in about four steps."""
        low = min(values)
        high = max(values)
        min_step = (high - low or abs(high) or 1) / 4
        power = 10.0 ** math.floor(math.log10(min_step))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_step)
        first = math.floor(low / step)
        last = max(math.ceil(high / step), first + 1)
        return cls([round(step * index, 12) for index in range(first, last + 1)])

    def position(self, value: float) -> float:
        """Return where a value lies, in percent of the axis's length."""
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)
