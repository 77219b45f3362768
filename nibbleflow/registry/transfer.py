"""Moves a checkpoint's files to and from storage, several files and several parts of each at a time."""

import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from nibbleflow.checkpoint.manifest import MANIFEST, Manifest
from nibbleflow.errors import CheckpointError, Fault, UnreachableError
from nibbleflow.files.atomic import require_room, resumable_folder
from nibbleflow.files.hashing import HASH_BLOCK, FileHasher, FileRecord
from nibbleflow.registry.storage.interface import PART_BYTES, Storage

PARALLEL_FILES = 4
PARALLEL_PARTS = 8
JOURNAL = ".pulled"
DAMAGED = "The stored copy is damaged. Push it again, with --resend."


class Transfer(NamedTuple):
    files: Executor
    parts: Executor
    progress: Callable[[int], object]


@contextmanager
def transfer(label: str, size: int) -> Iterator[Transfer]:
    """After a failure, work that has not begun is dropped."""
    files = ThreadPoolExecutor(PARALLEL_FILES)
    parts = ThreadPoolExecutor(PARALLEL_PARTS)
    with tqdm(desc=label, total=size, unit="B", unit_scale=True, disable=None, leave=False) as bar:
        try:
            yield Transfer(files, parts, bar.update)
        finally:
            for pool, wait in ((files, False), (parts, True), (files, True)):
                pool.shutdown(wait, cancel_futures=True)


def download_files(storage: Storage, sizes: Mapping[str, int], folder: Path) -> None:
    """From a prefix that has no manifest."""
    with transfer("Pulling", sum(sizes.values())) as work:
        done = work.files.map(lambda name: storage.download(name, folder / name), sizes)
        for size, _ in zip(sizes.values(), done, strict=True):
            work.progress(size)


def size_faults(storage: Storage, prefix: str, manifest: Manifest) -> list[Fault]:
    stored = storage.files(prefix, hidden=True)
    return [
        Fault(name, f"has {stored[name].size:,} bytes, not {record.size:,}" if name in stored else "missing")
        for name, record in manifest.files.items()
        if name not in stored or stored[name].size != record.size
    ]


def download_checkpoint(storage: Storage, prefix: str, manifest: Manifest, out: Path) -> None:
    """`out` appears only if every file has the manifest's hash. An interrupted pull is carried on."""
    with resumable_folder(
        out, lambda error: isinstance(error, UnreachableError | KeyboardInterrupt), wait=True
    ) as draft:
        if faults := size_faults(storage, prefix, manifest):
            raise CheckpointError(storage.url(prefix), faults, DAMAGED)
        journal = _Journal(draft, manifest)
        require_room(
            out.resolve(), manifest.size - sum(path.stat().st_blocks * 512 for path in draft.iterdir())
        )
        with transfer("Pulling", manifest.size) as work:

            def pull(name: str) -> bool:
                fetch = _FileDownload(storage, f"{prefix}/{name}".lstrip("/"), draft / name, journal, work)
                return fetch.run(manifest.files[name])

            whole = dict(zip(manifest.files, work.files.map(pull, manifest.files), strict=True))
        if faults := [
            Fault(name, f"its content differs from the hash in {MANIFEST}")
            for name in whole
            if not whole[name]
        ]:
            raise CheckpointError(storage.url(prefix), faults, DAMAGED)
        (draft / MANIFEST).write_bytes(manifest.to_bytes())
        journal.path.unlink()


class _Journal:
    """A line for each part that has arrived. It is only a hint: the hashes decide."""

    def __init__(self, draft: Path, manifest: Manifest) -> None:
        self.path = draft / f"{JOURNAL}-{manifest.version}"
        if not self.path.exists():
            for path in draft.iterdir():
                path.unlink()
            self.path.touch()
        self._earlier = set(self.path.read_text().splitlines())

    def had(self, file: str, start: int) -> bool:
        return f"{start} {file!a}" in self._earlier

    def add(self, file: str, start: int) -> None:
        with self.path.open("a") as journal:
            journal.write(f"{start} {file!a}\n")


class _FileDownload(NamedTuple):
    storage: Storage
    key: str
    path: Path
    journal: _Journal
    work: Transfer

    def run(self, record: FileRecord) -> bool:
        starts = range(0, record.size, PART_BYTES)
        kept = {start for start in starts if self.journal.had(self.path.name, start)}
        self.path.touch()
        return self._fetch(record, kept) or (bool(kept) and self._fetch(record, set()))

    def _fetch(self, record: FileRecord, kept: set[int]) -> bool:
        def arrive(start: int) -> range:
            end = min(start + PART_BYTES, record.size)
            if start not in kept:
                content = self.storage.read_range(self.key, start, end - start)
                with self.path.open("r+b") as file:
                    file.seek(start)
                    file.write(content)
                self.journal.add(self.path.name, start)
            self.work.progress(end - start)
            return range(start, end, HASH_BLOCK)

        recorder = FileHasher()
        with self.path.open("rb") as file:  # what is hashed is what was written, as the next parts arrive
            for blocks in self.work.parts.map(arrive, range(0, record.size, PART_BYTES)):
                for start in blocks:
                    recorder.add(os.pread(file.fileno(), HASH_BLOCK, start))
        return recorder.record() == record
