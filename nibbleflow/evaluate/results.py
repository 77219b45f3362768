"""The record of a judgement, and of the release that it decided."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel

from nibbleflow.checkpoint.lineage import Export, Lineage
from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.evaluation import BULKY_FIELDS, Evaluation
from nibbleflow.evaluate.gate import Outcome, Verdict
from nibbleflow.registry.promotion import ResultFormat

LabelledRows = list[tuple[str, str]]
EVALUATION_FIELDS = ("source", "production", "candidate")


class ReloadRecord(BaseModel):
    """How the candidate came to be served."""

    production: str | None = None  # the version that the alias named when the release began
    from_weights: str | None = None  # set, with `seconds`, if the engine was reloaded in place
    seconds: float | None = None
    cold_start_reason: str | None = None


class CandidateSummary(BaseModel):
    """The main figures of one of a release's candidates."""

    recipe: str
    version: str
    outcome: Outcome
    accuracy: float
    kl: float | None


class Judgement(BaseModel):
    """A verdict, with the evaluations that it rests on."""

    verdict: Verdict
    source: Evaluation
    candidate: Evaluation
    production: Evaluation | None = None
    rivals: list[CandidateSummary] = []  # every candidate of the release, the chosen one first
    layer_errors: dict[str, list[float]] = {}  # by part of a layer
    worst_tensors: dict[str, float] = {}

    @property
    def references(self) -> dict[str, Evaluation]:
        """The evaluations that the candidate was compared with, by the verdict's names for them."""
        evaluations = [self.source]
        if self.production:
            evaluations.append(self.production)
        return dict(zip(self.verdict.comparisons, evaluations, strict=False))

    def brief(self) -> dict[str, Any]:
        """Return the JSON form without the evaluations' answers and logprobs."""
        return self.model_dump(mode="json", exclude=dict.fromkeys(EVALUATION_FIELDS, BULKY_FIELDS))

    def verdict_rows(self) -> LabelledRows:
        """Return the verdict and its checks as labelled rows."""
        verdict = self.verdict
        rows = [("Verdict", verdict.outcome.upper())]
        rows += [(f"  {check.outcome}", check.reason) for check in verdict.checks]
        if verdict.divergences:
            agreements = [
                f"{divergence.top1.value:.1%} on {kind}" for kind, divergence in verdict.divergences.items()
            ]
            rows.append(("Same top token", ", ".join(agreements)))
        if verdict.warning:
            rows.append(("Warning", verdict.warning))
        return rows


class Result(Judgement):
    """The stored record of one candidate of a release."""

    format_version: ResultFormat = 2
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
    lineage: Lineage | None = None  # of the source
    export: Export | None = None  # set if the candidate was given, not made

    def stored(self) -> dict[str, Any]:
        """Return the JSON form that the registry keeps, which has the answers but no logprobs."""
        return self.model_dump(mode="json", exclude={name: {"probe"} for name in EVALUATION_FIELDS})

    def fact_rows(self) -> LabelledRows:
        """Return labelled rows that describe the models, the task and the reload."""
        model = self.model
        if self.commit:
            model += f" at {self.commit[:12]}"
        rows = [("Model", model)]
        if self.lineage:
            rows += self.lineage.rows()
        if self.export:
            rows.append(("Candidate", str(self.export)))
        rows += [
            ("Questions", self.source.describe_task()),
            ("Source", f"{self.source_bytes / 1e6:,.1f} MB, {self.source.describe_score()}"),
        ]
        if self.production:
            rows.append(("Production", f"{self.reload.production}, {self.production.describe_score()}"))
        rows += [
            (
                self.export.format if self.export else "NVFP4",
                f"{self.recipe}, {self.candidate_bytes / 1e6:,.1f} MB, {self.candidate.describe_score()}",
            ),
            ("Engine", self.candidate.engine),
            ("Reload", self._describe_reload()),
        ]
        return rows

    def _describe_reload(self) -> str:
        reload = self.reload
        if reload.seconds is None:
            return f"none: {reload.cold_start_reason}"
        weights = f"{reload.from_weights} -> {self.candidate.weight_version}"
        return f"{reload.seconds:.2f} s in place, weights {weights}"


class Release(BaseModel):
    """The outcome of a release: the chosen candidate's result, and where it is stored."""

    result: Result
    promoted: bool
    checkpoint_url: str
    result_url: str
    report_url: str

    def brief(self) -> dict[str, Any]:
        """Return one flat JSON object, without answers and logprobs."""
        return self.result.brief() | self.model_dump(exclude={"result"})

    def summary(self) -> LabelledRows:
        """Return the labelled rows that the command line prints."""
        result = self.result
        rows = result.verdict_rows() + result.fact_rows()
        for other in result.rivals[1:]:
            figures = f"{other.accuracy:.1%}, KL {other.kl or 0:.3f}"
            rows.append(("Also tried", f"{other.recipe}, {figures}: {other.outcome}"))
        if self.promoted:
            alias_state = f"is now {result.version}"
        elif result.reload.production:
            alias_state = f"stays at {result.reload.production}"
        else:
            alias_state = "is not set"
        rows += [
            ("Alias", f"{result.name}@{result.alias} {alias_state}"),
            ("Checkpoint", self.checkpoint_url),
            ("Results", self.result_url),
            ("Report", self.report_url),
        ]
        return rows


class RejectedError(NibbleflowError):
    """Raised when a release ran and everything is stored, but the candidate did not pass the gate."""

    def __init__(self, release: Release) -> None:
        super().__init__(release)
        self.release = release

    def __str__(self) -> str:
        result = self.release.result
        return f"{result.name}@{result.version} was not promoted: {result.verdict.reason}."


def best_first(candidates: list[CandidateSummary]) -> list[CandidateSummary]:
    """Sort candidates by KL, with those that failed last.

    Choosing by accuracy would hand the gate the luckiest one.
    """
    return sorted(candidates, key=lambda summary: (summary.outcome == "fail", summary.kl is None, summary.kl))
