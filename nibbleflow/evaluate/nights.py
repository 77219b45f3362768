"""A night's evaluation of production, judged against the nights before it."""

from datetime import datetime
from typing import Literal, NamedTuple

from pydantic import BaseModel

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.fidelity import Divergence
from nibbleflow.evaluate.gate import judge
from nibbleflow.evaluate.options import GateOptions
from nibbleflow.evaluate.pages import Axis, render
from nibbleflow.evaluate.results import Rows
from nibbleflow.evaluate.statistics import Estimate
from nibbleflow.settings import PRODUCTION

NightOutcome = Literal["ok", "regression", "accepted", "error"]


class Night(BaseModel):
    format_version: Literal[1] = 1
    time: datetime
    name: str
    alias: str = PRODUCTION
    version: str | None = None
    outcome: NightOutcome
    reason: str
    upstream: str | None = None
    conditions: str | None = None  # equal for nights that can be compared
    accuracy: Estimate | None = None
    kl: dict[str, Estimate] = {}  # from the source, by kind of text
    speed: float | None = None  # output tokens/s
    trend_url: str | None = None

    @property
    def is_good(self) -> bool:
        return self.outcome in ("ok", "accepted")

    def summary(self) -> Rows:
        accuracy = self.accuracy
        rows = [
            ("Night", f"{self.outcome.upper()}: {self.reason}"),
            ("Version", self.version and f"{self.name}@{self.version}"),
            ("Upstream", self.upstream),
            ("Accuracy", accuracy and f"{accuracy.value:.1%} ({accuracy.low:.1%} to {accuracy.high:.1%})"),
            ("KL", ", ".join(f"{kl.value:.3f} on {kind}" for kind, kl in self.kl.items())),
            ("Speed", self.speed and f"{self.speed:,.0f} output tokens/s"),
            ("Trend", self.trend_url),
        ]
        return [(label, str(value)) for label, value in rows if value]


class BadNightError(NibbleflowError):
    def __init__(self, nights: list[Night]) -> None:
        super().__init__(nights)
        self.nights = nights

    def __str__(self) -> str:
        bad = (night for night in self.nights if not night.is_good)
        return "\n".join(
            f"{night.name}: {night.outcome}: {night.reason} {night.trend_url or ''}" for night in bad
        )


class Baseline(NamedTuple):
    label: str
    version: str | None
    evaluation: Evaluation
    kl: dict[str, Estimate]


def regressions(
    version: str,
    tonight: Evaluation,
    kl: dict[str, Divergence],
    baselines: list[Baseline],
    policy: GateOptions,
) -> list[str]:
    """Only what is proved counts, so that noise wakes nobody. The newest baseline comes first."""
    found = []
    for baseline in baselines:
        # Two versions differ by design, so only the same one must keep its distributions and tokenizer.
        is_same = baseline.version == version
        earlier = baseline.evaluation.model_copy(update={} if is_same else {"probe": None, "tokenizer": None})
        verdict = judge(tonight, {baseline.label: earlier}, policy, with_fidelity=is_same)
        found += [check.reason for check in verdict.checks if check.outcome == "fail"]
    for kind, now in kl.items() if baselines else ():
        before = baselines[0].kl.get(kind)
        if now.kl.low > max(policy.max_kl, before.high if before else 0):
            found.append(
                f"KL from the source on {kind} has risen to {now.kl.value:.3f}, beyond {policy.max_kl:g}"
            )
        elif now.is_unrelated and baselines[0].version != version:
            found.append(f"its top token is the source's on only {now.top1.value:.0%} of {kind}")
    return found


def changed_answers(version: str, tonight: Evaluation, baselines: list[Baseline]) -> str | None:
    """Between two deterministic runs of one version. Any change is then real, even if no score shows it."""
    if not baselines or (last := baselines[0]).version != version or last.evaluation.engine != tonight.engine:
        return None
    pairs = zip(tonight.answers, last.evaluation.answers, strict=True)
    changed = sum(now.output != then.output for now, then in pairs)
    return f"{changed} of {tonight.total} answers differ from {last.label}'s"


def trend_page(name: str, nights: list[Night]) -> str:
    def in_percent(share: Estimate | None) -> Estimate | None:
        return share and Estimate(**{field: 100 * value for field, value in share})

    series = {"Accuracy, in percent": [in_percent(night.accuracy) for night in nights]}
    for kind in dict.fromkeys(kind for night in nights for kind in night.kl):
        series[f"KL from the source, on {kind}"] = [night.kl.get(kind) for night in nights]
    speeds = (night.speed for night in nights)
    series["Output tokens/s"] = [Estimate(value=s, low=s, high=s) if s else None for s in speeds]
    plots = {
        title: (Axis.covering([0, *(point.high for point in points if point)]), points)
        for title, points in series.items()
        if any(points)
    }
    return render("trend.html", title=f"{name}, night by night", nights=nights, plots=plots)
