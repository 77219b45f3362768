"""Moves a checkpoint's files to and from storage."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tqdm import tqdm

from nibbleflow.checkpoint.atomic import new_folder
from nibbleflow.checkpoint.manifest import MANIFEST, Manifest, manifest_faults
from nibbleflow.errors import CheckpointError
from nibbleflow.registry.storage import Storage

PARALLEL_FILES = 4


def for_each_file(action: Callable[[str], None], sizes: Mapping[str, int], label: str) -> None:
    bar = tqdm(desc=label, total=sum(sizes.values()), unit="B", unit_scale=True, disable=None, leave=False)
    with bar, ThreadPoolExecutor(PARALLEL_FILES) as pool:
        for name, _ in zip(sizes, pool.map(action, sizes), strict=True):
            bar.update(sizes[name])


def download_files(storage: Storage, prefix: str, sizes: Mapping[str, int], folder: Path) -> None:
    for_each_file(
        lambda name: storage.download(f"{prefix}/{name}".lstrip("/"), folder / name), sizes, "Pulling"
    )


def download_checkpoint(storage: Storage, prefix: str, manifest: Manifest, out: Path) -> None:
    """`out` appears only if every file has the manifest's hash."""
    with new_folder(out, manifest.size) as draft:
        download_files(storage, prefix, {name: record.size for name, record in manifest.files.items()}, draft)
        if faults := manifest_faults(draft, manifest.files):
            raise CheckpointError(storage.url(prefix), faults, "The stored copy is damaged. Push it again.")
        (draft / MANIFEST).write_bytes(manifest.to_bytes())
