"""Storage in a folder."""

import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import BinaryIO
from uuid import uuid4

from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.files.hashing import HASH_BLOCK, FileRecord, block_digest, file_digest
from nibbleflow.registry.storage.interface import PROBE_PREFIX, ObjectInfo, Upload

PARTIAL_PREFIX = ".partial-"
OPEN_ATTEMPTS = 20


class FolderStorage:
    """A `Storage` whose objects are the files under a folder."""

    def __init__(self, root: Path) -> None:
        if root.exists() and not root.is_dir():
            raise UsageError(f"The store {root} is a file, not a folder.")
        self._root = root

    def url(self, key: str) -> str:
        return str(self._root / key)

    def link(self, key: str, signed_seconds: int | None = None) -> str:
        return (self._root / key).as_uri()

    def local_path(self, key: str) -> Path:
        return self._root / key

    def read(self, key: str) -> bytes | None:
        path = self._root / key
        with suppress(FileNotFoundError, NotADirectoryError):
            if stat.S_ISREG(path.stat().st_mode):  # as in `files`, a folder or a pipe is no object
                return path.read_bytes()
        return None

    def read_range(self, key: str, start: int, length: int) -> bytes:
        with (self._root / key).open("rb") as file:
            file.seek(start)
            return file.read(length)

    def create(self, key: str, content: bytes) -> bool:
        try:
            with self._atomic_write(key, replace=False) as output:
                output.write(content)
        except FileExistsError:
            return False
        return True

    def require_writable(self, prefix: str) -> None:
        target = self._root / prefix
        nearest = next(folder for folder in (target, *target.parents) if folder.exists())
        # Another user may own one of these, such as `aliases`. A file server's own folders do not matter.
        subfolders = [target / name for name in self.folders(prefix) if name.isalpha()]
        for folder in (nearest, *subfolders):
            try:
                _try_writing(folder)
            except FileNotFoundError:
                continue  # a `delete` took the folder while it was empty
            except OSError as error:
                raise NibbleflowError(
                    f"The store cannot be written at {folder} ({error.strerror}). "
                    "It needs the right to write, and a file system with hard links."
                ) from None

    def write(self, key: str, content: bytes) -> None:
        with self._atomic_write(key) as output:
            output.write(content)

    def delete(self, key: str) -> None:
        (self._root / key).unlink(missing_ok=True)
        with suppress(OSError):  # as in S3, a folder lasts as long as it holds something
            for folder in Path(key).parents[:-1]:
                (self._root / folder).rmdir()

    def keeps_deleted(self) -> bool:
        return False

    def has_file(self, key: str, record: FileRecord) -> bool:
        with suppress(FileNotFoundError), (self._root / key).open("rb") as file:
            return file_digest(map(block_digest, _read_blocks(file))) == record.xxh3
        return False

    def upload(self, key: str, upload: Upload) -> None:
        _remove_abandoned_partials((self._root / key).parent)
        with self._atomic_write(key) as output, upload.path.open("rb") as file:
            digests = []
            for block in _read_blocks(file):
                digests.append(block_digest(block))
                bytes_written = output.write(block)
                upload.progress(bytes_written)
            upload.require_hash(file_digest(digests))

    def abort_upload(self, resume_key: str) -> None:
        self.delete(resume_key)

    def copy(self, source: str, key: str, record: FileRecord) -> bool:
        return False  # a hard link would let damage to one version reach the other

    def download(self, key: str, path: Path) -> None:
        if not (self._root / key).is_file():
            raise NibbleflowError(f"{self.url(key)} is missing from the store.")
        shutil.copyfile(self._root / key, path)

    def files(self, prefix: str, hidden: bool = False) -> dict[str, ObjectInfo]:
        return {
            name: ObjectInfo(status.st_size, status.st_mtime)
            for name, status in self._entries(prefix, hidden)
            if stat.S_ISREG(status.st_mode)
        }

    def all_files(self, prefix: str) -> dict[str, ObjectInfo]:
        files = self.files(prefix, hidden=True)
        for name, status in self._entries(prefix, hidden=True):
            # What a link leads to is not the store's to delete.
            if stat.S_ISDIR(status.st_mode) and not (self._root / prefix / name).is_symlink():
                files |= {f"{name}/{path}": info for path, info in self.all_files(f"{prefix}/{name}").items()}
        return files

    def folders(self, prefix: str) -> list[str]:
        return [name for name, status in self._entries(prefix, hidden=False) if stat.S_ISDIR(status.st_mode)]

    def _entries(self, prefix: str, hidden: bool) -> Iterator[tuple[str, os.stat_result]]:
        """Yield a folder's entries in sorted order, skipping those that others delete meanwhile."""
        with suppress(FileNotFoundError, NotADirectoryError):
            for path in sorted((self._root / prefix).iterdir()):
                with suppress(FileNotFoundError):
                    if hidden or not path.name.startswith("."):
                        yield path.name, path.stat()

    @contextmanager
    def _atomic_write(self, key: str, replace: bool = True) -> Iterator[BinaryIO]:
        """Yield a temporary file that becomes `key` when the block succeeds.

        Without `replace`, raise FileExistsError if the key exists.
        """
        target = self._root / key
        path = target.with_name(PARTIAL_PREFIX + uuid4().hex)
        try:
            with _open_with_parents(path) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                yield file
                file.flush()
                os.fsync(file)
                if replace:
                    path.replace(target)
                else:
                    os.link(path, target)  # unlike a rename, a link never replaces
            _fsync_folder(target.parent)
        except OSError as error:
            error.filename = error.filename or str(target)  # a full disk names no file
            raise
        finally:
            path.unlink(missing_ok=True)


def _open_with_parents(path: Path) -> BinaryIO:
    for _ in range(OPEN_ATTEMPTS):
        with suppress(FileNotFoundError, FileExistsError):  # a `delete` took the folder while it was empty
            path.parent.mkdir(parents=True, exist_ok=True)
            return path.open("xb")
    raise NibbleflowError(f"{path.parent} cannot be made a folder.")


def _try_writing(folder: Path) -> None:
    """Write a file and link to it, as `create` does, and remove both."""
    with NamedTemporaryFile(dir=folder, prefix=PROBE_PREFIX, buffering=0) as file:
        file.write(b"\n")
        link = Path(f"{file.name}-link")
        link.hardlink_to(file.name)
        link.unlink()


def _read_blocks(file: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: file.read(HASH_BLOCK), b"")


def _remove_abandoned_partials(folder: Path) -> None:
    """Remove the temporary files of dead writers. A live one holds its lock from before the first byte."""
    with suppress(FileNotFoundError):
        for path in folder.glob(f"{PARTIAL_PREFIX}*"):
            with suppress(OSError), path.open("rb") as file:
                if path.stat().st_size:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    path.unlink()


def _fsync_folder(folder: Path) -> None:
    with suppress(FileNotFoundError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
