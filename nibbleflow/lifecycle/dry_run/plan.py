"""What a dry run finds, as a JSON document and as labelled rows."""

from typing import Literal

from pydantic import BaseModel

Action = Literal["reuse", "run", "unknown"]


class Download(BaseModel):
    """A model that the release needs on this host."""

    role: str
    model: str
    weight_bytes: int
    download_bytes: int  # of what is not here yet


class Step(BaseModel):
    """A costly step, which the store may make unnecessary."""

    name: str
    action: Action
    reason: str | None = None


class Engine(BaseModel):
    """The engine that would serve a model."""

    role: str
    name: str
    device: str | None  # None if another worker evaluates
    reason: str


class QuestionSet(BaseModel):
    """A data set that would be asked, or a pair of lm-eval's logs that would be compared."""

    name: str
    scorer: str | None
    questions: int
    margin: float | None  # None without labels
    description: str


class ReservePlan(BaseModel):
    """The questions that are asked only if the accuracy check is inconclusive."""

    name: str
    questions: int


class Need(BaseModel):
    """An estimate of the disk space or memory that is needed in one place."""

    purpose: str
    place: str
    needed_bytes: int
    free_bytes: int | None  # None where this host cannot tell

    def __str__(self) -> str:
        text = f"about {format_size(self.needed_bytes)} for {self.purpose}"
        if self.free_bytes is None:
            return f"{text}, in {self.place}"
        shortage = ", which is TOO LITTLE" if self.needed_bytes > self.free_bytes else ""
        return f"{text}; {format_size(self.free_bytes)} is free in {self.place}{shortage}"


class Plan(BaseModel):
    """What a release would fetch, reuse and run, and what it would need for that."""

    format_version: Literal[1] = 1
    name: str
    store: str
    alias: str
    production: str | None  # the version that the alias names now
    promote: bool
    question_sets: list[QuestionSet]
    reserve: ReservePlan | None
    downloads: list[Download] = []
    engines: list[Engine] = []
    steps: list[Step] = []
    candidate_bytes: dict[str, int] = {}  # estimated, for each candidate that may have to be made
    disk: list[Need] = []
    memory: list[Need] = []
    warnings: list[str] = []
    not_checked: list[str] = []

    def rows(self) -> list[tuple[str, str]]:
        """Return the labelled rows that the command line prints."""
        rows = [("Dry run", "The checks passed. Nothing was quantized, evaluated or stored.")]
        for entry in self.downloads:
            fetch = (
                f"fetch {format_size(entry.download_bytes)}" if entry.download_bytes else "nothing to fetch"
            )
            rows.append(
                (entry.role.capitalize(), f"{entry.model}, {format_size(entry.weight_bytes)}: {fetch}")
            )
        for questions in self.question_sets:
            margin = "" if questions.margin is None else f"; margin {questions.margin:g}"
            rows.append(("Questions", questions.description + margin))
        reserve = f"up to {self.reserve.questions:,} of {self.reserve.name}" if self.reserve else "none"
        rows.append(("Reserve", reserve))
        for engine in self.engines:
            device = f" on {engine.device}" if engine.device else ""
            rows.append(("Engine", f"{engine.name}{device} for the {engine.role}. {engine.reason}"))
        for step in self.steps:
            rows.append(
                (step.action.capitalize(), f"{step.name}: {step.reason}" if step.reason else step.name)
            )
        rows += [
            ("Size", f"{name}: about {format_size(size)}") for name, size in self.candidate_bytes.items()
        ]
        rows += [("Disk", str(need)) for need in self.disk]
        rows += [("Memory", str(need)) for need in self.memory]
        state = f"is at {self.production}" if self.production else "is not set"
        outcome = "moves if the candidate passes" if self.promote else "stays so, because of --no-promote"
        rows += [("Store", self.store), ("Alias", f"{self.name}@{self.alias} {state}, and {outcome}")]
        rows += [("Warning", warning) for warning in self.warnings]
        return rows + [("Not checked", subject) for subject in self.not_checked]


def format_size(size: int) -> str:
    """Write a number of bytes in kB, MB or GB."""
    if size < 1e5:
        return f"{size / 1e3:.1f} kB"
    return f"{size / 1e6:.1f} MB" if size < 1e9 else f"{size / 1e9:,.1f} GB"
