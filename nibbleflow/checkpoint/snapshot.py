"""Fetches what a model needs from the hub, small files first, and proves it whole."""

from dataclasses import dataclass
from pathlib import Path

from nibbleflow.checkpoint.description import COMPANIONS, CONFIG, QUANT_CONFIG, describe
from nibbleflow.checkpoint.folder import open_checkpoint
from nibbleflow.checkpoint.hub import HubOptions, HubRepository
from nibbleflow.checkpoint.manifest import MANIFEST, read_manifest
from nibbleflow.checkpoint.shards import INDEX, shard_names


@dataclass(frozen=True)
class Snapshot:
    """A model folder on this machine, and where it came from."""

    model: str
    path: Path
    commit: str | None = None
    fetched: tuple[str, ...] = ()


def fetch_snapshot(repo_id: str, options: HubOptions) -> Snapshot:
    repository = HubRepository(repo_id, options)
    folder, listed = repository.folder, [name for name in repository.files if "/" not in name]
    repository.ensure([CONFIG, *(name for name in (QUANT_CONFIG, INDEX, MANIFEST) if name in listed)])
    repository.ensure(name for name in COMPANIONS if name in listed)
    describe(folder)  # refuses a foreign architecture or format before the large files
    manifest = read_manifest(folder)
    others = manifest.files.keys() - {CONFIG, QUANT_CONFIG, INDEX, *COMPANIONS} if manifest else set()
    repository.ensure(sorted({*shard_names(folder, listed), *others}))
    open_checkpoint(folder)
    return Snapshot(repo_id, folder, repository.commit, tuple(sorted(repository.fetched)))
