"""What a release's stages hand on, in memory or through the store."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field

from nibbleflow.checkpoint.any_model import open_model
from nibbleflow.checkpoint.doubts import checkpoint_warnings
from nibbleflow.checkpoint.lineage import Lineage
from nibbleflow.checkpoint.manifest import Manifest, Provenance, build_manifest
from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.evaluate.results import Repair
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.registry.aliases import Move

SOURCES = "sources"  # the kind of record that holds a Source


class Source(BaseModel):
    """The model from which a release's candidates are made."""

    format_version: Literal[1] = 1
    model: str
    commit: str | None
    version: str  # of its content, as in a store
    weight_version: str
    size: int
    lineage: Lineage | None = None
    warnings: list[str] = []  # about files that are passed over, and its tokenizer
    folder: Path | None = Field(None, exclude=True)  # on the host that fetched it

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot) -> Self:
        """Check a model's folder, and name it by its content."""
        checkpoint = open_model(snapshot.path)
        manifest = build_manifest(checkpoint, Provenance())
        return cls(
            model=snapshot.model,
            commit=snapshot.commit,
            version=manifest.version,
            weight_version=manifest.weight_version,
            size=checkpoint.size,
            lineage=snapshot.lineage,
            warnings=checkpoint_warnings(checkpoint),
            folder=snapshot.path,
        )


class Candidates(BaseModel):
    """Checkpoints whose files are in the store. They become versions when their manifests follow."""

    source: Source
    manifests: list[Manifest]
    repairs: dict[str, Repair] = {}  # by recipe, under `--fp8-share auto`


@dataclass(frozen=True)
class PendingCandidates:
    """Candidates whose uploads may still be running. Each function waits for one's manifest."""

    source: Source
    uploads: list[Callable[[], Manifest]]
    repairs: dict[str, Repair] = field(default_factory=dict)

    @classmethod
    def from_uploaded(cls, candidates: Candidates) -> Self:
        """Wrap candidates that are in the store already."""
        uploads = [already_uploaded(manifest) for manifest in candidates.manifests]
        return cls(candidates.source, uploads, candidates.repairs)

    def wait(self) -> Candidates:
        """Return once every upload has ended."""
        return Candidates(
            source=self.source, manifests=[upload() for upload in self.uploads], repairs=self.repairs
        )


def already_uploaded(manifest: Manifest) -> Callable[[], Manifest]:
    """Stand in for the upload of a candidate that needs none."""
    return lambda: manifest


class ResultKey(NamedTuple):
    """Where the result of the candidate that was put forward is stored."""

    version: str
    name: str


class Job(BaseModel):
    """One release. A stage that runs on another worker reads it, and fills in its own part."""

    format_version: Literal[1] = 1
    plan: ReleaseOptions
    upstream: str  # the model as it was named, which the plan may name by a copy in the store
    upstream_options: dict[str, Any] = {}  # as the user gave them, where the plan has copies instead
    stored_files: dict[str, str] = {}  # from each data file to the key of its copy in the store
    production: str | None  # the version that the alias named when the release began
    last_move: Move | None = Field(None, exclude=True)  # that put it there; known to the release flow only
    candidates: Candidates | None = None
    result: ResultKey | None = None
