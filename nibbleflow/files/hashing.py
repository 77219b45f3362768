"""Content hashes. XXH3 is taken block by block, so that a loader can hash in parallel as it reads."""

import hashlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash
from pydantic import BaseModel, NonNegativeInt

HASH_BLOCK = 4 << 20  # part of the manifest format


class FileRecord(BaseModel, frozen=True):
    size: NonNegativeInt
    sha256: str
    xxh3: str


def block_digest(block: bytes | memoryview) -> bytes:
    return xxhash.xxh3_128_digest(block)  # type: ignore[arg-type]


def file_digest(block_digests: Iterable[bytes]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(block_digests))


def weight_version(shard_digests: Mapping[str, str]) -> str:
    """The identity of a checkpoint's weights, from each shard's `file_digest`."""
    return xxhash.xxh3_64_hexdigest("".join(sorted(shard_digests.values())).encode())


def patched_version(base: str, patch: str) -> str:
    """The identity of weights after a partial update."""
    return xxhash.xxh3_64_hexdigest(f"{base}+{patch}".encode())


class FileHasher:
    """Takes a file's blocks in order."""

    def __init__(self) -> None:
        self._sha256 = hashlib.sha256()
        self._blocks = list[bytes]()
        self._size = 0

    def add(self, block: bytes) -> None:
        self._sha256.update(block)
        self._blocks.append(block_digest(block))
        self._size += len(block)

    def record(self) -> FileRecord:
        return FileRecord(size=self._size, sha256=self._sha256.hexdigest(), xxh3=file_digest(self._blocks))


def hash_file(path: Path) -> FileRecord:
    recorder = FileHasher()
    with path.open("rb") as file:
        while block := file.read(HASH_BLOCK):
            recorder.add(block)
    return recorder.record()


def hash_files(folder: Path, names: Iterable[str]) -> dict[str, FileRecord]:
    ordered = sorted(names)
    with ThreadPoolExecutor(8) as pool:
        return dict(zip(ordered, pool.map(hash_file, (folder / name for name in ordered)), strict=True))
