"""What a registry needs from a place to keep files."""

from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import NamedTuple, Protocol

from nibbleflow.errors import CheckpointError, Fault
from nibbleflow.files.hashing import HASH_BLOCK, FileRecord

S3_SCHEME = "s3://"
PROBE_PREFIX = ".probe-"  # of the objects by which `require_writable` tries a store
PART_BYTES = 4 * HASH_BLOCK


class ObjectInfo(NamedTuple):
    """The size and modification time of a stored object."""

    size: int
    modified: float  # seconds since 1970, by the store's clock


class Upload(NamedTuple):
    """A local file to upload, with the size and hashes that it must have."""

    path: Path
    record: FileRecord
    resume_key: str  # where the storage may remember how far it got
    part_pool: Executor
    progress: Callable[[int], object]

    def require_hash(self, xxh3: str) -> None:
        """Raise CheckpointError unless `xxh3`, the hash of the bytes that were sent, is the record's."""
        if xxh3 != self.record.xxh3:
            fault = Fault(self.path.name, "its content is not what was hashed")
            raise CheckpointError(
                self.path.parent, [fault], "It changed while it was being pushed. Push it again."
            )


class Storage(Protocol):
    """An object store. Keys are paths with slashes, and an object is either complete or absent."""

    def url(self, key: str) -> str:
        """Return a key's address, as a user would give it."""

    def link(self, key: str, signed_seconds: int | None = None) -> str:
        """Return an address that a browser can open.

        On S3, `signed_seconds` makes it work for anybody for that long. Such a link must be kept secret.
        """

    def local_path(self, key: str) -> Path | None:
        """Return where a key can be read without a download, or None if the store is remote."""

    def read(self, key: str) -> bytes | None:
        """Return an object's content, or None if it is absent."""

    def read_range(self, key: str, start: int, length: int) -> bytes:
        """Return `length` bytes of an object, from the offset `start`."""

    def create(self, key: str, content: bytes) -> bool:
        """Write a new object, or return False if the key exists. Among racing calls exactly one wins."""

    def require_writable(self, prefix: str) -> None:
        """Raise NibbleflowError unless `create` and `write` will work under a prefix. Nothing is left."""

    def write(self, key: str, content: bytes) -> None:
        """Write an object, replacing any earlier one."""

    def delete(self, key: str) -> None:
        """Delete an object. An absent key is no error."""

    def keeps_deleted(self) -> bool | None:
        """Say whether deleted objects still take up room, or return None if that cannot be found out."""

    def has_file(self, key: str, record: FileRecord) -> bool:
        """Return whether the key holds the file that the record describes.

        A folder checks the bytes. S3 checks only that they were uploaded as this record.
        """

    def upload(self, key: str, upload: Upload) -> None:
        """Upload a file. The key appears only if the bytes that were sent match the record."""

    def abort_upload(self, resume_key: str) -> None:
        """Discard an unfinished upload, and the key that remembers it."""

    def copy(self, source: str, key: str, record: FileRecord) -> bool:
        """Copy an object within the store, and return whether that was done.

        It is done only if `source` matches the record, and a copy is cheaper than an upload.
        """

    def download(self, key: str, path: Path) -> None:
        """Write an object to a local file."""

    def files(self, prefix: str, hidden: bool = False) -> dict[str, ObjectInfo]:
        """List the objects directly under `prefix`. `hidden` includes names that begin with a dot."""

    def all_files(self, prefix: str) -> dict[str, ObjectInfo]:
        """List the objects at any depth under `prefix`, hidden ones too, by their paths from there."""

    def folders(self, prefix: str) -> list[str]:
        """List the folders directly under `prefix`."""
