"""This machine's copies of versions that are stored in S3."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from nibbleflow.checkpoint.manifest import MANIFEST, Manifest, manifest_faults
from nibbleflow.errors import UsageError
from nibbleflow.registry.storage.interface import Storage
from nibbleflow.registry.transfer import download_checkpoint
from nibbleflow.settings import home

KEPT_COPIES = 4
KEPT_SECONDS = 24 * 3600


def copy_of(storage: Storage, prefix: str, manifest: Manifest) -> Path:
    folder = copy_folder(manifest.version)
    if folder.exists() and manifest_faults(folder, manifest.files):
        shutil.rmtree(folder, ignore_errors=True)
    if not folder.exists():
        try:
            download_checkpoint(storage, prefix, manifest, folder)
        except UsageError:
            if not (folder / MANIFEST).is_file():  # or else another process got there first
                raise
    return folder


def copy_folder(name: str) -> Path:
    """Counts as a use of it, and makes room by dropping copies that are neither recent nor among the last."""
    (root := home() / "checkpoints").mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):
        os.utime(root / name)
    with suppress(FileNotFoundError):  # another process is at the same task
        for used, path in sorted((path.stat().st_mtime, path) for path in root.iterdir())[:-KEPT_COPIES]:
            if used < time.time() - KEPT_SECONDS:
                shutil.rmtree(path, ignore_errors=True)
    return root / name
