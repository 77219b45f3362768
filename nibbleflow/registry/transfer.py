"""Moves a checkpoint's files to and from storage, several files and several parts of each at a time."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from nibbleflow.checkpoint.manifest import MANIFEST, Manifest
from nibbleflow.errors import CheckpointError, Fault, UsageError
from nibbleflow.files.atomic import require_disk_space, resumable_folder
from nibbleflow.files.hashing import HASH_BLOCK, FileHasher, FileRecord
from nibbleflow.progress import BYTES, show_progress
from nibbleflow.registry.storage.interface import PART_BYTES, ObjectInfo, Storage

PARALLEL_FILES = 4
PARALLEL_PARTS = 8
JOURNAL = ".pulled"
DAMAGED_REMEDY = "The stored copy is damaged. Push it again, with --resend."


class TransferPools(NamedTuple):
    """The thread pools of one upload or download, and the callback that counts its bytes."""

    files: Executor
    parts: Executor
    progress: Callable[[int], object]


@contextmanager
def transfer_pools(label: str, size: int) -> Iterator[TransferPools]:
    """Yield the pools for a transfer of `size` bytes. After a failure, work that has not begun is dropped."""
    files = ThreadPoolExecutor(PARALLEL_FILES)
    parts = ThreadPoolExecutor(PARALLEL_PARTS)
    with show_progress(label, size, BYTES) as advance:
        try:
            yield TransferPools(files, parts, advance)
        finally:
            # A file's worker waits for its parts, so it is joined only after they are cancelled.
            files.shutdown(wait=False, cancel_futures=True)
            parts.shutdown(wait=True, cancel_futures=True)
            files.shutdown(wait=True, cancel_futures=True)


def download_files(storage: Storage, sizes: Mapping[str, int], folder: Path) -> None:
    """Download the files named in `sizes` from a prefix that has no manifest, so no hash is checked."""
    _make_parents(folder, sizes)
    with transfer_pools("Pulling", sum(sizes.values())) as pools:
        downloads = pools.files.map(lambda name: storage.download(name, folder / name), sizes)
        for size, _ in zip(sizes.values(), downloads, strict=True):
            pools.progress(size)


def size_faults(storage: Storage, prefix: str, manifest: Manifest) -> list[Fault]:
    """List the manifest's files that are missing under `prefix`, or have the wrong size."""
    stored: dict[str, ObjectInfo] = {}
    for folder in {name[: name.rfind("/") + 1] for name in manifest.files}:
        files = storage.files(f"{prefix}/{folder}".strip("/"), hidden=True)
        stored |= {folder + name: info for name, info in files.items()}
    faults = []
    for name, record in manifest.files.items():
        if name not in stored:
            faults.append(Fault(name, "missing"))
        elif stored[name].size != record.size:
            faults.append(Fault(name, f"has {stored[name].size:,} bytes, not {record.size:,}"))
    return faults


def download_checkpoint(storage: Storage, prefix: str, manifest: Manifest, out: Path) -> None:
    """Download a checkpoint into `out`, which appears only if every file has the manifest's hash.

    An interrupted download is resumed.
    """
    with resumable_folder(out, _is_interruption, wait=True) as draft:
        if faults := size_faults(storage, prefix, manifest):
            raise CheckpointError(storage.url(prefix), faults, DAMAGED_REMEDY)
        bytes_on_disk = sum(path.stat().st_blocks * 512 for path in draft.rglob("*"))
        require_disk_space(out.resolve(), manifest.size - bytes_on_disk)
        journal = _Journal(draft, manifest)
        _make_parents(draft, manifest.files)
        with transfer_pools("Pulling", manifest.size) as pools:

            def download_file(name: str) -> bool:
                key = f"{prefix}/{name}".lstrip("/")
                return _FileDownload(storage, key, name, draft, journal, pools).run(manifest.files[name])

            hash_matches = list(pools.files.map(download_file, manifest.files))
        faults = [
            Fault(name, f"its content differs from the hash in {MANIFEST}")
            for name, matches in zip(manifest.files, hash_matches, strict=True)
            if not matches
        ]
        if faults:
            raise CheckpointError(storage.url(prefix), faults, DAMAGED_REMEDY)
        (draft / MANIFEST).write_bytes(manifest.to_bytes())
        journal.path.unlink()


def _make_parents(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)


def _is_interruption(error: BaseException) -> bool:
    """Say whether what has arrived is worth keeping: it is not if it is damaged, or the disk has failed."""
    return not isinstance(error, CheckpointError | UsageError | OSError)


class _Journal:
    """A file with a line for each part that has arrived. It is only a hint: the hashes decide."""

    def __init__(self, draft: Path, manifest: Manifest) -> None:
        self.path = draft / f"{JOURNAL}-{manifest.version}"
        if not self.path.exists():
            for path in draft.iterdir():
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            self.path.touch()
        self._earlier_lines = set(self.path.read_text(errors="replace").splitlines())

    def has_part(self, file: str, start: int) -> bool:
        """Return whether an earlier attempt downloaded the part at this offset."""
        return f"{start} {file!a}" in self._earlier_lines

    def add_part(self, file: str, start: int) -> None:
        with self.path.open("a") as journal:
            journal.write(f"{start} {file!a}\n")


class _FileDownload(NamedTuple):
    """The download of one file, in parallel parts."""

    storage: Storage
    key: str
    name: str
    folder: Path
    journal: _Journal
    pools: TransferPools

    @property
    def path(self) -> Path:
        return self.folder / self.name

    def run(self, record: FileRecord) -> bool:
        """Download the file, and return whether it matches the record.

        If it does not and parts of an earlier attempt were reused, it is downloaded once more without them.
        """
        starts = range(0, record.size, PART_BYTES)
        reused_starts = {start for start in starts if self.journal.has_part(self.name, start)}
        self.path.touch()
        if self._download(record, reused_starts):
            return True
        return bool(reused_starts) and self._download(record, set())

    def _download(self, record: FileRecord, reused_starts: set[int]) -> bool:
        def download_part(start: int) -> range:
            """Write one part unless it is reused, and return the offsets of its hash blocks."""
            end = min(start + PART_BYTES, record.size)
            if start not in reused_starts:
                content = self.storage.read_range(self.key, start, end - start)
                with self.path.open("r+b") as file:
                    file.seek(start)
                    file.write(content)
                self.journal.add_part(self.name, start)
            self.pools.progress(end - start)
            return range(start, end, HASH_BLOCK)

        hasher = FileHasher()
        with self.path.open("rb") as file:  # what is hashed is what was written, as the next parts arrive
            for block_offsets in self.pools.parts.map(download_part, range(0, record.size, PART_BYTES)):
                for offset in block_offsets:
                    hasher.add(os.pread(file.fileno(), HASH_BLOCK, offset))
        return hasher.record() == record
