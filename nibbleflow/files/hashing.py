"""Hashes files. XXH3 is taken block by block, so that a loader can hash in parallel as it reads."""

import hashlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash
from pydantic import BaseModel, NonNegativeInt

HASH_BLOCK = 4 << 20  # part of the manifest format


class FileRecord(BaseModel, frozen=True):
    """A file's size and hashes, as a manifest stores them."""

    size: NonNegativeInt
    sha256: str
    xxh3: str


def block_digest(block: bytes | memoryview) -> bytes:
    """Return the XXH3 digest of one block of a file."""
    return xxhash.xxh3_128_digest(block)  # type: ignore[arg-type]


def file_digest(block_digests: Iterable[bytes]) -> str:
    """Combine the digests of a file's blocks, in order, into the file's."""
    return xxhash.xxh3_128_hexdigest(b"".join(block_digests))


def weight_version(shard_digests: Mapping[str, str]) -> str:
    """Return the identity of a checkpoint's weights, from each shard's `file_digest`."""
    return xxhash.xxh3_64_hexdigest("".join(sorted(shard_digests.values())).encode())


def patched_version(base: str, patch: str) -> str:
    """Return the identity of the weights `base` after the partial update `patch`."""
    return xxhash.xxh3_64_hexdigest(f"{base}+{patch}".encode())


class FileHasher:
    """Builds a FileRecord from a file's blocks, which must be added in order."""

    def __init__(self) -> None:
        self._sha256 = hashlib.sha256()
        self._block_digests = list[bytes]()
        self._size = 0

    def add(self, block: bytes) -> None:
        self._sha256.update(block)
        self._block_digests.append(block_digest(block))
        self._size += len(block)

    def record(self) -> FileRecord:
        return FileRecord(
            size=self._size, sha256=self._sha256.hexdigest(), xxh3=file_digest(self._block_digests)
        )


def hash_file(path: Path) -> FileRecord:
    """Read a file, and return its size and hashes."""
    hasher = FileHasher()
    with path.open("rb") as file:
        while block := file.read(HASH_BLOCK):
            hasher.add(block)
    return hasher.record()


def hash_files(folder: Path, names: Iterable[str]) -> dict[str, FileRecord]:
    """Hash the named files of a folder in parallel."""
    sorted_names = sorted(names)
    with ThreadPoolExecutor(8) as pool:
        records = pool.map(hash_file, [folder / name for name in sorted_names])
        return dict(zip(sorted_names, records, strict=True))
