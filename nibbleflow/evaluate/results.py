"""The stored record of a release, and its summary."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.gate import Verdict
from nibbleflow.evaluate.run import Evaluation


class Handover(BaseModel):
    """How the candidate came to be served."""

    production: str | None = None  # the version that the alias named when the release began
    from_weights: str | None = None  # set, with `seconds`, if the engine was reloaded in place
    seconds: float | None = None
    cold_start_reason: str | None = None


class Result(BaseModel):
    format_version: Literal[1] = 1
    time: datetime
    name: str
    version: str
    alias: str
    model: str
    commit: str | None
    recipe: str
    source_bytes: int
    candidate_bytes: int
    reload: Handover
    verdict: Verdict
    source: Evaluation
    candidate: Evaluation

    def brief(self) -> dict[str, Any]:
        """Without each question's answer."""
        return self.model_dump(mode="json", exclude={"source": {"answers"}, "candidate": {"answers"}})


class Release(BaseModel):
    result: Result
    promoted: bool
    checkpoint_url: str
    result_url: str

    def brief(self) -> dict[str, Any]:
        return self.result.brief() | self.model_dump(exclude={"result"})

    def summary(self) -> list[tuple[str, str]]:
        result, handover = self.result, self.result.reload

        def score(run: Evaluation, size: int) -> str:
            cut = f", {run.truncated} cut off" if run.truncated else ""
            return f"{size / 1e6:,.1f} MB, {run.accuracy:.1%} ({run.correct} of {run.total}{cut})"

        reload = f"none: {handover.cold_start_reason}"
        if handover.seconds is not None:
            reload = f"{handover.seconds:.2f} s in place, weights {handover.from_weights} -> "
            reload += str(result.candidate.weight_version)
        alias = f"{result.name}@{result.alias}"
        kept = f"stays at {handover.production}" if handover.production else "is not set"
        return [
            ("Model", result.model + (f" at {result.commit[:12]}" if result.commit else "")),
            ("Questions", f"{result.source.dataset}, {result.source.num_shots} shots"),
            ("Source", score(result.source, result.source_bytes)),
            ("NVFP4", score(result.candidate, result.candidate_bytes)),
            ("Engine", result.candidate.engine),
            ("Reload", reload),
            ("Verdict", f"{result.verdict.outcome.upper()}: {result.verdict.reason}"),
            *([("Warning", result.verdict.warning)] if result.verdict.warning else []),
            ("Alias", f"{alias} is now {result.version}" if self.promoted else f"{alias} {kept}"),
            ("Checkpoint", self.checkpoint_url),
            ("Results", self.result_url),
        ]


class RejectedError(NibbleflowError):
    """The lifecycle ran and everything is stored, but the candidate failed the gate."""

    def __init__(self, release: Release) -> None:
        super().__init__(release)
        self.release = release

    def __str__(self) -> str:
        result = self.release.result
        return f"{result.name}@{result.version} was not promoted: {result.verdict.reason}."
