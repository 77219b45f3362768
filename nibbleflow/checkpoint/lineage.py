"""Records what a source was assembled from, and who made a candidate."""

from pydantic import BaseModel


class Origin(BaseModel, frozen=True):
    """A model or an adapter as it was named, and what it held then."""

    model: str
    commit: str | None = None  # on the hub
    version: str  # of its content

    def __str__(self) -> str:
        return (
            f"{self.model} at {self.commit[:12]}" if self.commit else f"{self.model}, content {self.version}"
        )


class Lineage(BaseModel, frozen=True):
    """How a source that was not simply a folder of full weights became one."""

    checkpoint: str | None = None  # the subfolder that was chosen from a trainer's output
    adapter: Origin | None = None
    base: Origin | None = None

    def rows(self) -> list[tuple[str, str]]:
        """Return labelled rows for a summary or a report."""
        rows = []
        if self.checkpoint:
            rows.append(("Trainer's step", f"{self.checkpoint}, the latest that was complete"))
        if self.adapter:
            rows += [("Adapter", str(self.adapter)), ("Merged into", str(self.base))]
        return rows


class Export(BaseModel, frozen=True):
    """A quantized checkpoint that was given to a release."""

    origin: Origin
    producer: str  # the tool, with its version where the checkpoint states that
    format: str
    warnings: list[str] = []  # a sentence for each way in which it may not be its source's equal

    def __str__(self) -> str:
        return f"{self.origin}, made by {self.producer}"
