"""What a registry needs from a place to keep files."""

from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import NamedTuple, Protocol

from nibbleflow.errors import CheckpointError, Fault
from nibbleflow.files.hashing import HASH_BLOCK, FileRecord

S3_SCHEME = "s3://"
PART_BYTES = 4 * HASH_BLOCK


class ObjectInfo(NamedTuple):
    size: int
    modified: float  # seconds since 1970, by the store's clock


class Upload(NamedTuple):
    path: Path
    record: FileRecord
    note: str  # a key under which the storage may remember how far it got
    parts: Executor
    progress: Callable[[int], object]

    def require(self, xxh3: str) -> None:
        """Of the bytes that were sent."""
        if xxh3 != self.record.xxh3:
            fault = Fault(self.path.name, "its content is not what was hashed")
            raise CheckpointError(
                self.path.parent, [fault], "It changed while it was being pushed. Push it again."
            )


class Storage(Protocol):
    """Keys are paths with slashes. An object is either whole or absent."""

    def url(self, key: str) -> str: ...

    def local_path(self, key: str) -> Path | None:
        """Where a key can be read without a download, if anywhere."""

    def read(self, key: str) -> bytes | None: ...

    def read_range(self, key: str, start: int, length: int) -> bytes: ...

    def create(self, key: str, content: bytes) -> bool:
        """False if the key exists. Among racing calls exactly one wins."""

    def write(self, key: str, content: bytes) -> None: ...

    def delete(self, key: str) -> None:
        """An absent key is no error."""

    def holds(self, key: str, record: FileRecord) -> bool:
        """A folder checks the bytes; S3, that they were uploaded as this record."""

    def upload(self, key: str, upload: Upload) -> None:
        """The key appears only if the bytes sent are those of the record."""

    def abandon_upload(self, note: str) -> None: ...

    def copy(self, source: str, key: str, record: FileRecord) -> bool:
        """Within the store, if `source` holds the record and that is cheaper than an upload."""

    def download(self, key: str, path: Path) -> None: ...

    def files(self, prefix: str, hidden: bool = False) -> dict[str, ObjectInfo]:
        """Directly under `prefix`."""

    def folders(self, prefix: str) -> list[str]: ...
