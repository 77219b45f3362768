"""Fetches what a model needs from the hub, small files first, and proves it whole."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nibbleflow.checkpoint.description import COMPANIONS, CONFIG, QUANT_CONFIG, describe, unsupported_reason
from nibbleflow.checkpoint.folder import WeightFiles, open_checkpoint, open_weights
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
    fetched: tuple[str, ...] = ()


def validate_config(folder: Path, any_architecture: bool) -> Callable[[Path], WeightFiles]:
    """Refuses a foreign model from its small files, and returns what will open it once it is whole."""
    if any_architecture and unsupported_reason(folder):
        return open_weights
    describe(folder)
    return open_checkpoint


def fetch_snapshot(repo_id: str, options: HubOptions, any_architecture: bool = False) -> Snapshot:
    repository = HubRepository(repo_id, options)
    folder = repository.folder
    listed = [name for name in repository.files if "/" not in name]
    repository.ensure([CONFIG, *(name for name in (QUANT_CONFIG, INDEX, MANIFEST) if name in listed)])
    repository.ensure(name for name in COMPANIONS if name in listed)
    open_whole = validate_config(folder, any_architecture)
    manifest = read_manifest(folder)
    others = manifest.files.keys() - {CONFIG, QUANT_CONFIG, INDEX, *COMPANIONS} if manifest else set()
    repository.ensure(sorted({*shard_names(folder, listed), *others}))
    open_whole(folder)
    return Snapshot(repo_id, folder, repository.commit, tuple(sorted(repository.fetched)))
