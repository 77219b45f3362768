"""A night's evaluation of production, judged against the nights before it."""

from datetime import datetime
from typing import Literal, NamedTuple

from pydantic import BaseModel

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.checks import LENGTH
from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.fidelity import Divergence
from nibbleflow.evaluate.gate import judge
from nibbleflow.evaluate.options import GateOptions
from nibbleflow.evaluate.pages import Axis, render
from nibbleflow.evaluate.regrading import SharedQuestions
from nibbleflow.evaluate.results import LabelledRows
from nibbleflow.evaluate.statistics import Estimate
from nibbleflow.settings import PRODUCTION

NightOutcome = Literal["ok", "regression", "accepted", "error"]


class Night(BaseModel):
    """The stored record of one nightly evaluation of an alias."""

    format_version: Literal[1] = 1
    time: datetime
    name: str
    alias: str = PRODUCTION
    version: str | None = None
    outcome: NightOutcome
    reason: str
    upstream: str | None = None
    conditions: str | None = None  # a hash that is equal for nights that ask the same in the same way
    accuracy: Estimate | None = None
    kl: dict[str, Estimate] = {}  # from the source, by kind of text
    speed: float | None = None  # output tokens/s
    trend_url: str | None = None
    margin: float | None = None  # in points of accuracy; earlier records lack this and the next two
    max_kl: float | None = None
    baseline_accuracy: float | None = None  # the best of the baselines that were asked all the same questions

    @property
    def was_evaluated(self) -> bool:
        """Whether the model gave answers that night."""
        return bool(self.accuracy or self.conditions)

    @property
    def is_good(self) -> bool:
        """Whether the night needs nobody's attention."""
        return self.outcome in ("ok", "accepted")

    @property
    def is_too_low_to_judge(self) -> bool:
        """Whether the night is "ok" at an accuracy within the margin of zero, which proves nothing."""
        if self.outcome != "ok" or self.accuracy is None:
            return False
        return 100 * self.accuracy.value <= (self.margin or 0)

    def summary(self) -> LabelledRows:
        """Return the labelled rows that the command line prints."""
        accuracy = self.accuracy
        rows = [("Night", f"{self.outcome.upper()}: {self.reason}")]
        if self.is_too_low_to_judge:
            rows.append(
                ("Warning", "Accuracy is within the margin of zero, so a broken model would score the same.")
            )
        if self.version:
            rows.append(("Version", f"{self.name}@{self.version}"))
        if self.upstream:
            rows.append(("Upstream", self.upstream))
        if accuracy:
            rows.append(("Accuracy", f"{accuracy.value:.1%} ({accuracy.low:.1%} to {accuracy.high:.1%})"))
        if self.kl:
            rows.append(("KL", ", ".join(f"{kl.value:.3f} on {kind}" for kind, kl in self.kl.items())))
        if self.speed:
            rows.append(("Speed", f"{self.speed:,.0f} output tokens/s"))
        if self.trend_url:
            rows.append(("Trend", self.trend_url))
        return rows


class BadNightError(NibbleflowError):
    """Raised after a nightly run in which a model regressed or could not be evaluated."""

    def __init__(self, nights: list[Night]) -> None:
        super().__init__(nights)
        self.nights = nights

    def __str__(self) -> str:
        bad_nights = [night for night in self.nights if not night.is_good]
        return "\n".join(
            f"{night.name}: {night.outcome}: {night.reason} {night.trend_url or ''}" for night in bad_nights
        )


class Baseline(NamedTuple):
    """An earlier evaluation against which a night is judged, beside the night's own on the same questions."""

    label: str
    version: str | None
    shared: SharedQuestions
    kl: dict[str, Estimate]


def regressions(
    version: str,
    divergences: dict[str, Divergence],
    baselines: list[Baseline],
    options: GateOptions,
    suite_margins: dict[str, float],
) -> list[str]:
    """Describe each of tonight's losses. Only what is proved counts, so that noise wakes nobody.

    `divergences` are tonight's from the source. The newest baseline comes first.
    """
    if not baselines:
        return []
    losses = []
    for baseline in baselines:
        # Two versions differ by design, so only the same one must keep its KL, tokenizer and length.
        is_same_version = baseline.version == version
        tonight = baseline.shared.current
        reference = baseline.shared.earlier
        if not is_same_version:
            reference = _without_identity(reference)
        verdict = judge(
            tonight, {baseline.label: reference}, options, is_same_version, suite_margins=suite_margins
        )
        failed = [check for check in verdict.checks if check.outcome == "fail"]
        losses += [check.reason for check in failed if is_same_version or not check.name.endswith(LENGTH)]

    newest = baselines[0]
    for kind, divergence in divergences.items():
        kl = divergence.kl
        earlier_kl = newest.kl.get(kind)
        earlier_high = earlier_kl.high if earlier_kl else 0
        if kl.low > max(options.max_kl, earlier_high):
            losses.append(
                f"KL from the source on {kind} has risen to {kl.value:.3f}, beyond {options.max_kl:g}"
            )
        elif divergence.is_unrelated and newest.version != version:
            losses.append(f"its top token is the source's on only {divergence.top1.value:.0%} of {kind}")
    return losses


def _without_identity(evaluation: Evaluation) -> Evaluation:
    suites = {name: _without_identity(suite) for name, suite in evaluation.suites.items()}
    return evaluation.model_copy(update={"probe": None, "tokenizer": None, "suites": suites})


def changed_answers(version: str, baselines: list[Baseline]) -> str | None:
    """Say how many answers differ from the newest baseline's, if that ran the same version and engine.

    Such runs are deterministic, so any change is real, even if no score shows it.
    """
    if not baselines:
        return None
    newest = baselines[0]
    tonight = newest.shared.current
    earlier = newest.shared.earlier
    if newest.version != version or earlier.engine != tonight.engine:
        return None
    pairs = zip(tonight.answers, earlier.answers, strict=True)
    num_changed = sum(answer.output != earlier_answer.output for answer, earlier_answer in pairs)
    return f"{num_changed} of {tonight.total} answers differ from {newest.label}'s"


class Plot(NamedTuple):
    """One figure of each night, with the limit that held for it."""

    axis: Axis
    points: list[Estimate | None]
    limits: list[float | None]
    note: str


def trend_page(name: str, nights: list[Night], reports: dict[str, str]) -> str:
    """Render the HTML page that plots accuracy, KL and speed over the nights, oldest first.

    `reports` maps a version to the address of its report.
    """
    accuracies = [_in_percent(night.accuracy) for night in nights]
    floors = [_accuracy_floor(night) for night in nights]
    floor_note = "The amber line lies one margin below the best run that the night was compared with."
    plots = {"Accuracy, in percent": _plot(accuracies, floors, floor_note, from_zero=False)}
    max_kls = [night.max_kl for night in nights]
    for kind in dict.fromkeys(kind for night in nights for kind in night.kl):
        kls = [night.kl.get(kind) for night in nights]
        plots[f"KL from the source, on {kind}"] = _plot(kls, max_kls, "The amber line is the KL limit.")
    speeds = [_without_interval(night.speed) for night in nights]
    plots["Output tokens/s"] = _plot(speeds, [None] * len(nights), "")
    return render(
        "trend.html",
        title=f"{name}, night by night",
        nights=nights,
        plots={title: plot for title, plot in plots.items() if plot},
        reports=reports,
    )


def _plot(
    points: list[Estimate | None], limits: list[float | None], note: str, from_zero: bool = True
) -> Plot | None:
    highs = [point.high for point in points if point]
    if not highs:
        return None
    known_limits = [limit for limit in limits if limit is not None]
    # A margin of a point or two would be invisible on an axis that begins at zero.
    lowest = 0 if from_zero else max(0, min(point.low for point in points if point))
    return Plot(Axis.covering([lowest, *highs, *known_limits]), points, limits, note if known_limits else "")


def _accuracy_floor(night: Night) -> float | None:
    if night.baseline_accuracy is None or night.margin is None:
        return None
    return max(0, 100 * night.baseline_accuracy - night.margin)


def _in_percent(fraction: Estimate | None) -> Estimate | None:
    if fraction is None:
        return None
    return Estimate(value=100 * fraction.value, low=100 * fraction.low, high=100 * fraction.high)


def _without_interval(value: float | None) -> Estimate | None:
    return Estimate(value=value, low=value, high=value) if value else None
