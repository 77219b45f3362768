"""The record of a judgement, and of the release that it decided."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel

from nibbleflow.checkpoint.lineage import Export, Lineage
from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.comparison import Outcome
from nibbleflow.evaluate.evaluation import BULKY_FIELDS, LOGPROB_FIELDS, Evaluation
from nibbleflow.evaluate.fidelity import Fidelity
from nibbleflow.evaluate.gate import Verdict
from nibbleflow.evaluate.statistics import Estimate
from nibbleflow.registry.promotion import ResultFormat

LabelledRows = list[tuple[str, str]]
SOURCE = "the source"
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
    accuracy: float | None
    kl: float | None


class RepairStep(BaseModel):
    """One FP8 share that `--fp8-share auto` tried."""

    format_version: Literal[1] = 1
    fp8_share: float  # as it was asked for
    bits_per_weight: float  # of the quantized weights
    size: int  # of the shards, in bytes
    kl: Estimate  # on held-out text


class Repair(BaseModel):
    """The climb of `--fp8-share auto`. Its last step is the candidate."""

    steps: list[RepairStep]
    kl_limit: float  # under which a pass is expected

    @property
    def predicts_pass(self) -> bool:
        return self.steps[-1].kl.high <= self.kl_limit


class Judgement(BaseModel):
    """A verdict, with the evaluations that it rests on."""

    verdict: Verdict
    source: Evaluation
    candidate: Evaluation
    production: Evaluation | None = None
    rivals: list[CandidateSummary] = []  # every candidate of the release, the chosen one first
    layer_errors: dict[str, list[float]] = {}  # by part of a layer
    worst_tensors: dict[str, float] = {}
    w4a4: Fidelity | None = None  # with 4-bit activations, if the candidate has scales but was served without
    repair: Repair | None = None

    @property
    def suites(self) -> dict[str, "Judgement"]:
        """The judgement on each further suite, by its name."""
        return {
            name: Judgement(
                verdict=verdict,
                source=self.source.suites[name],
                candidate=self.candidate.suites[name],
                production=self.production.suites.get(name) if self.production else None,
            )
            for name, verdict in self.verdict.suites.items()
        }

    def suite_rows(self) -> LabelledRows:
        """Return a row for each further suite, with what was asked and how each model scored."""
        rows = []
        for name, suite in self.suites.items():
            scores = suite.candidate.describe_score()
            if suite.source.has_labels:
                scores = f"the source {suite.source.describe_score()}, the candidate {scores}"
            rows.append((f"Suite {name}", f"{suite.source.describe_task()}: {scores}"))
        return rows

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
        rows += self.precision_rows() + self.reserve_rows()
        if verdict.warning:
            rows.append(("Warning", verdict.warning))
        return rows

    def precision_rows(self) -> LabelledRows:
        """Say for which precision the verdict holds, and what is known of W4A4 if that is another."""
        rows = []
        if self.verdict.precision == "W4A4":
            origin = "emulated" if self.candidate.emulate_w4a4 else "computed"
            rows.append(("Holds for", f"W4A4: 4-bit activations, {origin} as Blackwell serves them"))
        elif self.verdict.precision == "W4A16":
            rows.append(("Holds for", "W4A16: 16-bit activations, as Hopper serves them"))
        if self.w4a4:
            figures = ", ".join(f"{entry.kl.value:.3f} on {kind}" for kind, entry in self.w4a4.kinds.items())
            kl = f"is {figures}" if figures else f"was not measured, because {self.w4a4.unmeasured_reason}"
            rows.append(
                (
                    "W4A4",
                    f"not judged. With Blackwell's 4-bit activations KL {kl}; --emulate-w4a4 judges that",
                )
            )
        return rows

    def reserve_rows(self) -> LabelledRows:
        """Give the reserve's scores apart from those of the data set's own questions."""
        rows = []
        for name, comparison in self.verdict.comparisons.items():
            if scores := comparison.reserve:
                drop = scores.drop_without
                text = (
                    f"{scores.candidate_accuracy:.1%} against {name}'s {scores.reference_accuracy:.1%}, on "
                    f"{scores.questions:,} questions of {self.verdict.reserve}. On {self.candidate.dataset} "
                    f"alone the drop is {drop.value:.1f} ({drop.low:.1f} to {drop.high:.1f})"
                )
                rows.append(("Reserve", text))
        return rows

    def advice_rows(self) -> LabelledRows:
        """Return the next command to try and the reason for it, unless the verdict is a pass."""
        rows = [("Advice", self.verdict.next_reason), ("Next", self.verdict.next_command)]
        return [(label, text) for label, text in rows if text]


class Result(Judgement):
    """The stored record of one candidate of a release."""

    format_version: ResultFormat = 2  # 3 if its evaluations have format 2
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
    stored_files: dict[str, str] = {}  # from a data file in `parameters` to the key of its copy in the store
    lineage: Lineage | None = None  # of the source
    export: Export | None = None  # set if the candidate was given, not made
    fp8_share: float = 0  # of the quantized weights
    command: str | None = None  # that repeats the release

    @property
    def has_system_prompt(self) -> bool:
        """Whether the release was given --system."""
        return bool(self.parameters.get("system"))

    def stored(self) -> dict[str, Any]:
        """Return the JSON form that the registry keeps, which has the answers but no logprobs."""
        return self.model_dump(mode="json", exclude=dict.fromkeys(EVALUATION_FIELDS, LOGPROB_FIELDS))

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
        questions = self.source.describe_task()
        if self.has_system_prompt:
            questions += ", with a system prompt"
        rows += [
            ("Questions", questions),
            ("Source", f"{self.source_bytes / 1e6:,.1f} MB, {self.source.describe_score()}"),
        ]
        if self.production:
            rows.append(("Production", f"{self.reload.production}, {self.production.describe_score()}"))
        rows += [
            (
                self.export.format if self.export else "NVFP4",
                f"{self.recipe}, {self.candidate_bytes / 1e6:,.1f} MB, {self.candidate.describe_score()}",
            ),
            *self.suite_rows(),
            ("Engine", self.candidate.engine),
            ("Reload", self._describe_reload()),
        ]
        if self.fp8_share:
            rows.append(("In FP8", f"{self.fp8_share:.1%} of the quantized weights"))
        if self.repair:
            steps = [f"{step.kl.value:.3f} at {step.bits_per_weight:.2f} bits" for step in self.repair.steps]
            rows.append(
                ("Held-out KL", f"{', '.join(steps)}; a pass is expected below {self.repair.kl_limit:.3f}")
            )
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
    promote_command: str | None = None  # set if the candidate passed under --no-promote
    misloads: list[str] = []  # how SGLang or vLLM is known to refuse or misread the checkpoint

    def brief(self) -> dict[str, Any]:
        """Return one flat JSON object, without answers and logprobs."""
        return self.result.brief() | self.model_dump(exclude={"result"})

    def summary(self) -> LabelledRows:
        """Return the labelled rows that the command line prints."""
        result = self.result
        rows = result.verdict_rows() + result.fact_rows()
        for other in result.rivals[1:]:
            figures = f"KL {other.kl or 0:.3f}"
            if other.accuracy is not None:
                figures = f"{other.accuracy:.1%}, {figures}"
            rows.append(("Also tried", f"{other.recipe}, {figures}: {other.outcome}"))
        rows += [("Note", note) for note in self.misloads]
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
        if self.promote_command:
            rows.append(("To promote it", self.promote_command))
        return rows + result.advice_rows()


class RejectedError(NibbleflowError):
    """Raised when a release ran and everything is stored, but the candidate did not pass the gate."""

    def __init__(self, release: Release) -> None:
        super().__init__(release)
        self.release = release

    def __str__(self) -> str:
        result = self.release.result
        advice = f" Next, try: {result.verdict.next_command}" if result.verdict.next_command else ""
        return f"{result.name}@{result.version} was not promoted: {result.verdict.reason}.{advice}"


def best_first(candidates: list[CandidateSummary]) -> list[CandidateSummary]:
    """Sort candidates by KL, with those that failed last.

    Choosing by accuracy would hand the gate the luckiest one.
    """
    return sorted(candidates, key=lambda summary: (summary.outcome == "fail", summary.kl is None, summary.kl))
