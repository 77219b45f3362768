"""The record of a judgement, and of the release that it decided."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.evaluation import BULKY, Evaluation
from nibbleflow.evaluate.gate import Outcome, Verdict

Rows = list[tuple[str, str]]
EVALUATIONS = ("source", "production", "candidate")


class ReloadRecord(BaseModel):
    """How the candidate came to be served."""

    production: str | None = None  # the version that the alias named when the release began
    from_weights: str | None = None  # set, with `seconds`, if the engine was reloaded in place
    seconds: float | None = None
    cold_start_reason: str | None = None


class CandidateSummary(BaseModel):
    recipe: str
    version: str
    outcome: Outcome
    accuracy: float
    kl: float | None


class Judgement(BaseModel):
    verdict: Verdict
    source: Evaluation
    candidate: Evaluation
    production: Evaluation | None = None
    rivals: list[CandidateSummary] = []  # every recipe that was tried, the one put forward first
    layer_errors: dict[str, list[float]] = {}  # by part of a layer
    worst_tensors: dict[str, float] = {}

    @property
    def references(self) -> dict[str, Evaluation]:
        """By the names that the verdict calls them."""
        return dict(zip(self.verdict.comparisons, filter(None, (self.source, self.production)), strict=False))

    def brief(self) -> dict[str, Any]:
        """Without each question's answer."""
        return self.model_dump(mode="json", exclude=dict.fromkeys(EVALUATIONS, BULKY))

    def verdict_rows(self) -> Rows:
        verdict = self.verdict
        rows = [("Verdict", verdict.outcome.upper())]
        rows += [(f"  {check.outcome}", check.reason) for check in verdict.checks]
        if verdict.divergences:
            shares = (f"{found.top1.value:.1%} on {kind}" for kind, found in verdict.divergences.items())
            rows.append(("Same top token", ", ".join(shares)))
        return rows + ([("Warning", verdict.warning)] if verdict.warning else [])


class Result(Judgement):
    format_version: Literal[1, 2] = 2
    time: datetime
    name: str
    version: str
    alias: str
    model: str
    commit: str | None
    recipe: str
    source_bytes: int
    candidate_bytes: int
    reload: ReloadRecord
    source_version: str | None = None  # of the source's content
    parameters: dict[str, Any] = {}  # of the release flow

    def stored(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={name: {"probe"} for name in EVALUATIONS})

    def facts(self) -> Rows:
        handover = self.reload
        reload = f"none: {handover.cold_start_reason}"
        if handover.seconds is not None:
            reload = f"{handover.seconds:.2f} s in place, weights {handover.from_weights} -> "
            reload += str(self.candidate.weight_version)
        production = (
            [("Production", f"{handover.production}, {self.production.score()}")] if self.production else []
        )
        return [
            ("Model", self.model + (f" at {self.commit[:12]}" if self.commit else "")),
            ("Questions", self.source.questions()),
            ("Source", f"{self.source_bytes / 1e6:,.1f} MB, {self.source.score()}"),
            *production,
            ("NVFP4", f"{self.recipe}, {self.candidate_bytes / 1e6:,.1f} MB, {self.candidate.score()}"),
            ("Engine", self.candidate.engine),
            ("Reload", reload),
        ]


class Release(BaseModel):
    result: Result
    promoted: bool
    checkpoint_url: str
    result_url: str
    report_url: str

    def brief(self) -> dict[str, Any]:
        return self.result.brief() | self.model_dump(exclude={"result"})

    def summary(self) -> Rows:
        result = self.result
        before = self.result.reload.production
        alias = f"{result.name}@{result.alias}"
        kept = f"stays at {before}" if before else "is not set"
        others = [
            ("Also tried", f"{rival.recipe}, {rival.accuracy:.1%}, KL {rival.kl or 0:.3f}: {rival.outcome}")
            for rival in result.rivals[1:]
        ]
        return [
            *result.verdict_rows(),
            *result.facts(),
            *others,
            ("Alias", f"{alias} is now {result.version}" if self.promoted else f"{alias} {kept}"),
            ("Checkpoint", self.checkpoint_url),
            ("Results", self.result_url),
            ("Report", self.report_url),
        ]


class RejectedError(NibbleflowError):
    """The lifecycle ran and everything is stored, but the candidate did not pass the gate."""

    def __init__(self, release: Release) -> None:
        super().__init__(release)
        self.release = release

    def __str__(self) -> str:
        result = self.release.result
        return f"{result.name}@{result.version} was not promoted: {result.verdict.reason}."


def best_first(rivals: list[CandidateSummary]) -> list[CandidateSummary]:
    """By KL, among those that did not fail. Choosing by accuracy would hand the gate the luckiest one."""
    return sorted(rivals, key=lambda rival: (rival.outcome == "fail", rival.kl is None, rival.kl))
