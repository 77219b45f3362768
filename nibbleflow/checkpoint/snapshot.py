"""Fetches what a model needs from the hub, small files first, and proves it whole."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from nibbleflow.checkpoint.any_model import open_model, summarize_model
from nibbleflow.checkpoint.contents import companion_files
from nibbleflow.checkpoint.description import CONFIG, QUANT_CONFIG
from nibbleflow.checkpoint.lineage import Lineage
from nibbleflow.checkpoint.manifest import MANIFEST, read_manifest
from nibbleflow.checkpoint.tokenizer import read_tokenizer
from nibbleflow.files.shards import INDEX, SINGLE
from nibbleflow.files.weight_files import MODEL_SHARD, select_weights
from nibbleflow.options.common import HubOptions

if TYPE_CHECKING:
    from nibbleflow.files.hub import HubRepository

log = logging.getLogger(__name__)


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
    from nibbleflow.files.hub import HubRepository  # its client would delay the start of an engine

    return complete_snapshot(HubRepository(repo_id, options))


def complete_snapshot(repository: "HubRepository") -> Snapshot:
    """Do the same for a repository whose commit is already resolved."""
    repository.ensure(fetch_small_files(repository))
    open_model(repository.folder)
    fetched = tuple(sorted(repository.fetched))
    return Snapshot(repository.repo_id, repository.folder, repository.commit, fetched)


def fetch_small_files(repository: "HubRepository") -> list[str]:
    """Download and check the configuration and the tokenizer, and list the other files that a model needs."""
    folder = repository.folder
    top_level_files = [name for name in repository.files if "/" not in name]
    shards = [name for name in top_level_files if MODEL_SHARD.fullmatch(name)]
    if SINGLE in top_level_files and shards:  # only its owner could delete one, so do as transformers does
        log.warning(
            "%s: %s and the other shards are not used, but %s.", repository.repo_id, min(shards), SINGLE
        )
        top_level_files = [name for name in top_level_files if name not in (*shards, INDEX)]
    optional = [name for name in (QUANT_CONFIG, INDEX, MANIFEST) if name in top_level_files]
    repository.ensure([CONFIG, *optional])
    companions = companion_files(repository.files)
    repository.ensure(companions)
    # These two refuse what they can before the weights are fetched.
    summarize_model(folder)
    read_tokenizer(folder)
    selection = select_weights(folder, top_level_files)
    for warning in selection.warnings:
        log.warning("%s: %s", repository.repo_id, warning)
    remaining = set(selection.shards)
    if manifest := read_manifest(folder):
        remaining |= manifest.files.keys() - {CONFIG, QUANT_CONFIG, INDEX, *companions}
    return sorted(remaining)
