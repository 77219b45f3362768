"""This machine's copies of versions that are stored in S3."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from nibbleflow.checkpoint.manifest import MANIFEST, Manifest, manifest_faults, read_manifest
from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.registry.storage.interface import Storage
from nibbleflow.registry.transfer import download_checkpoint
from nibbleflow.settings import home

KEEP_NEWEST = 4
KEEP_SECONDS = 24 * 3600


def ensure_local_copy(storage: Storage, prefix: str, manifest: Manifest) -> Path:
    """Return the folder of a version's local copy, downloading it if it is missing or damaged."""
    folder = local_copy_folder(manifest.version)
    if folder.exists() and not is_whole(folder, manifest.version):
        shutil.rmtree(folder, ignore_errors=True)
    if not folder.exists():
        try:
            download_checkpoint(storage, prefix, manifest, folder)
        except UsageError:
            if not (folder / MANIFEST).is_file():  # or else another process got there first
                raise
    return folder


def is_whole(folder: Path, version: str | None = None) -> bool:
    """Say whether a folder has a sound manifest, of `version` if that is given, and all that it lists."""
    try:
        manifest = read_manifest(folder)
    except NibbleflowError:
        return False
    if manifest is None or version not in (None, manifest.version):
        return False
    return not manifest_faults(folder, manifest.files)


def copies_folder() -> Path:
    """Return the folder that holds all local copies."""
    return home() / "checkpoints"


def local_copy_folder(name: str) -> Path:
    """Return the folder for a local copy. This counts as a use of it, and evicts unused copies."""
    root = copies_folder()
    root.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):
        os.utime(root / name)
    _evict_unused_copies(root)
    return root / name


def _evict_unused_copies(root: Path) -> None:
    """Remove the copies that are neither recently used nor among the newest."""
    with suppress(FileNotFoundError):  # another process is evicting too
        oldest_first = sorted((path.stat().st_mtime, path) for path in root.iterdir())
        for last_used, path in oldest_first[:-KEEP_NEWEST]:
            if last_used < time.time() - KEEP_SECONDS:
                shutil.rmtree(path, ignore_errors=True)
