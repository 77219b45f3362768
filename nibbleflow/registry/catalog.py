"""Finds out, for each stored version, how its latest release ended and where the report of that is."""

import logging
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal, NamedTuple

from pydantic import AwareDatetime, BaseModel

from nibbleflow.checkpoint.manifest import MANIFEST, Manifest
from nibbleflow.registry.documents import DamagedRecordError, Documents
from nibbleflow.registry.promotion import ResultFormat
from nibbleflow.registry.registry import PARALLEL_READS, Registry, version_key

log = logging.getLogger(__name__)
UNREADABLE = "unreadable"  # in place of the verdict of a result that is damaged, or of a later format


class _Verdict(BaseModel):
    """The part of a stored verdict that a listing needs."""

    outcome: str


class _Score(BaseModel):
    """The part of a stored evaluation that a listing needs."""

    accuracy: float | None = None


class _Parameters(BaseModel):
    """The part of a release's parameters that a listing needs."""

    model: str | None = None  # as the user named it, while a manifest may name a copy in the store


class _Headline(BaseModel):
    """The part of a stored result that a listing needs."""

    format_version: ResultFormat = 2
    time: AwareDatetime
    verdict: _Verdict
    candidate: _Score
    parameters: _Parameters = _Parameters()


class StoredHeadline(BaseModel):
    """A copy of a result's headline, which spares a listing the megabytes of its answers."""

    format_version: Literal[1] = 1
    result_bytes: int  # a result of another size has been cut or changed since
    headline: _Headline


class CatalogEntry(NamedTuple):
    """A version, its aliases, and the main facts of its latest result."""

    name: str
    manifest: Manifest
    aliases: list[str]
    time: datetime  # of the latest result, or else of the push
    verdict: str | None = None
    accuracy: float | None = None
    result_name: str | None = None
    released_model: str | None = None

    @property
    def source(self) -> str | None:
        """The model from which the version was made."""
        return self.released_model or self.manifest.provenance.source

    def brief(self) -> dict[str, Any]:
        """Return the JSON form."""
        manifest = self.manifest
        return {
            "name": self.name,
            "version": manifest.version,
            "bytes": manifest.size,
            "aliases": self.aliases,
            **manifest.model_dump(include={"weight_version", "provenance"}),
            "time": self.time.isoformat(),
            "source": self.source,
            "verdict": self.verdict,
            "accuracy": self.accuracy,
        }


def list_entries(registry: Registry, names: list[str]) -> list[CatalogEntry]:
    """Describe every version of these models, the newest first."""
    entries: list[CatalogEntry] = []
    with ThreadPoolExecutor(PARALLEL_READS) as pool:
        for name in names:
            describe = partial(_describe, registry, name, _alias_targets(registry, name))
            entries += pool.map(describe, registry.versions(name))
    return sorted(entries, key=lambda entry: entry.time, reverse=True)


def find_entry(registry: Registry, name: str, selector: str) -> CatalogEntry:
    """Describe the version that `selector`, a version or an alias, names."""
    return _describe(registry, name, _alias_targets(registry, name), registry.resolve(name, selector))


def latest_report(registry: Registry, name: str, version: str) -> str | None:
    """Return the key of a version's latest report, or None if it has none."""
    root = registry.results(name, version).root
    pages = _sizes_by_name(registry, root, ".html")
    return f"{root}/{max(pages)}.html" if pages else None


def store_headline(registry: Registry, name: str, version: str, result_name: str) -> None:
    """Copy the headline of a stored result to where a listing looks for it first."""
    results = registry.results(name, version)
    size = _sizes_by_name(registry, results.root, ".json")[result_name]
    stored = StoredHeadline(result_bytes=size, headline=results.require(result_name, _Headline))
    _headlines(registry, name, version).write(result_name, stored)


def _describe(registry: Registry, name: str, targets: dict[str, str], manifest: Manifest) -> CatalogEntry:
    version = manifest.version
    entry = partial(CatalogEntry, name, manifest, [alias for alias in targets if targets[alias] == version])
    results = registry.results(name, version)
    latest = None
    try:
        sizes = _sizes_by_name(registry, results.root, ".json")
        if not sizes:
            return entry(_push_time(registry, name, version))
        latest = max(sizes)
        stored = _headlines(registry, name, version).read_if_intact(latest, StoredHeadline)
        if stored and stored.result_bytes == sizes[latest]:
            headline = stored.headline
        else:
            headline = results.require(latest, _Headline)
    except (DamagedRecordError, PermissionError) as error:
        log.warning("%s", error)
        return entry(_push_time(registry, name, version), verdict=UNREADABLE, result_name=latest)
    return entry(
        time=headline.time.astimezone(UTC),
        verdict=headline.verdict.outcome,
        accuracy=headline.candidate.accuracy,
        result_name=latest,
        released_model=headline.parameters.model,
    )


def _alias_targets(registry: Registry, name: str) -> dict[str, str]:
    """Map a model's aliases to their versions. One that cannot be read is left out, with a warning."""
    aliases = registry.aliases(name)
    targets = {}
    for alias in aliases.names():
        try:
            if move := aliases.current(alias):
                targets[alias] = move.version
        except DamagedRecordError as error:
            log.warning("%s", error)
    return targets


def _headlines(registry: Registry, name: str, version: str) -> Documents:
    return registry.documents(name, f"headlines/{version}")


def _sizes_by_name(registry: Registry, root: str, suffix: str) -> dict[str, int]:
    """List the files of one kind that are named by a time. Other files were put there by others."""
    return {
        file.removesuffix(suffix): info.size
        for file, info in registry.storage.files(root).items()
        if file.endswith(suffix) and file[0].isdigit()
    }


def _push_time(registry: Registry, name: str, version: str) -> datetime:
    info = registry.storage.files(version_key(name, version)).get(MANIFEST)  # unless gc has just taken it
    return datetime.fromtimestamp(info.modified if info else 0, UTC)
