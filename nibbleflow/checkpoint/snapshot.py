"""Fetches what a model needs from the hub, small files first, and proves it whole."""

from dataclasses import dataclass
from pathlib import Path

from nibbleflow.checkpoint.any_model import open_model, summarize_model
from nibbleflow.checkpoint.description import (
    COMPANION_FILES,
    CONFIG,
    QUANT_CONFIG,
)
from nibbleflow.checkpoint.lineage import Lineage
from nibbleflow.checkpoint.manifest import MANIFEST, read_manifest
from nibbleflow.files.hub import HubRepository
from nibbleflow.files.shards import INDEX, shard_names
from nibbleflow.options.common import HubOptions


@dataclass(frozen=True)
class Snapshot:
    """A model folder on this machine, and where it came from."""

    model: str
    path: Path
    commit: str | None = None
    fetched: tuple[str, ...] = ()  # the files that had to be downloaded
    lineage: Lineage | None = None


def fetch_snapshot(repo_id: str, options: HubOptions) -> Snapshot:
    """Download the files that a model needs and the cache lacks, and check the folder's structure."""
    return complete_snapshot(HubRepository(repo_id, options))


def complete_snapshot(repository: HubRepository) -> Snapshot:
    """Do the same for a repository whose commit is already resolved."""
    folder = repository.folder
    top_level_files = [name for name in repository.files if "/" not in name]
    optional = [name for name in (QUANT_CONFIG, INDEX, MANIFEST) if name in top_level_files]
    repository.ensure([CONFIG, *optional])
    repository.ensure(name for name in COMPANION_FILES if name in top_level_files)
    summarize_model(folder)  # refuses what it can before the weights are fetched
    manifest = read_manifest(folder)
    remaining = set(shard_names(folder, top_level_files))
    if manifest:
        remaining |= manifest.files.keys() - {CONFIG, QUANT_CONFIG, INDEX, *COMPANION_FILES}
    repository.ensure(sorted(remaining))
    open_model(folder)
    return Snapshot(repository.repo_id, folder, repository.commit, tuple(sorted(repository.fetched)))
