"""Storage in a folder."""

import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.files.hashing import HASH_BLOCK, FileRecord, block_digest, file_digest
from nibbleflow.registry.storage.interface import ObjectInfo, Upload

PARTIAL = ".partial-"
DRAFT_TRIES = 20


class FolderStorage:
    def __init__(self, root: Path) -> None:
        if root.exists() and not root.is_dir():
            raise UsageError(f"The store {root} is a file, not a folder.")
        self._root = root

    def url(self, key: str) -> str:
        return str(self._root / key)

    def local_path(self, key: str) -> Path:
        return self._root / key

    def read(self, key: str) -> bytes | None:
        try:
            return (self._root / key).read_bytes()
        except FileNotFoundError:
            return None

    def read_range(self, key: str, start: int, length: int) -> bytes:
        with (self._root / key).open("rb") as file:
            file.seek(start)
            return file.read(length)

    def create(self, key: str, content: bytes) -> bool:
        try:
            with self._draft(key, replace=False) as draft:
                draft.write(content)
        except FileExistsError:
            return False
        return True

    def write(self, key: str, content: bytes) -> None:
        with self._draft(key) as draft:
            draft.write(content)

    def delete(self, key: str) -> None:
        (self._root / key).unlink(missing_ok=True)
        with suppress(OSError):  # as in S3, a folder lasts as long as it holds something
            (self._root / key).parent.rmdir()

    def holds(self, key: str, record: FileRecord) -> bool:
        with suppress(FileNotFoundError), (self._root / key).open("rb") as file:
            return file_digest(map(block_digest, _blocks(file))) == record.xxh3
        return False

    def upload(self, key: str, upload: Upload) -> None:
        _remove_dead_drafts((self._root / key).parent)
        with self._draft(key) as draft, upload.path.open("rb") as file:
            digests = []
            for block in _blocks(file):
                digests.append(block_digest(block))
                upload.progress(draft.write(block))
            upload.require(file_digest(digests))

    def abandon_upload(self, note: str) -> None:
        self.delete(note)

    def copy(self, source: str, key: str, record: FileRecord) -> bool:
        return False  # a hard link would let damage to one version reach the other

    def download(self, key: str, path: Path) -> None:
        if not (self._root / key).is_file():
            raise NibbleflowError(f"{self.url(key)} is missing from the store.")
        shutil.copyfile(self._root / key, path)

    def files(self, prefix: str, hidden: bool = False) -> dict[str, ObjectInfo]:
        found = self._entries(prefix, hidden)
        return {name: ObjectInfo(s.st_size, s.st_mtime) for name, s in found if stat.S_ISREG(s.st_mode)}

    def folders(self, prefix: str) -> list[str]:
        return [name for name, status in self._entries(prefix, False) if stat.S_ISDIR(status.st_mode)]

    def _entries(self, prefix: str, hidden: bool) -> Iterator[tuple[str, os.stat_result]]:
        """Others may be deleting meanwhile."""
        with suppress(FileNotFoundError, NotADirectoryError):
            for path in sorted((self._root / prefix).iterdir()):
                with suppress(FileNotFoundError):
                    if hidden or not path.name.startswith("."):
                        yield path.name, path.stat()

    @contextmanager
    def _draft(self, key: str, replace: bool = True) -> Iterator[BinaryIO]:
        target = self._root / key
        path = target.with_name(PARTIAL + uuid4().hex)
        try:
            with _open_with_parents(path) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                yield file
                file.flush()
                os.fsync(file)
                (os.replace if replace else os.link)(path, target)  # unlike a rename, a link never replaces
            _sync(target.parent)
        except OSError as error:
            error.filename = error.filename or str(target)  # a full disk names no file
            raise
        finally:
            path.unlink(missing_ok=True)


def _open_with_parents(path: Path) -> BinaryIO:
    for _ in range(DRAFT_TRIES):
        with suppress(FileNotFoundError, FileExistsError):  # a `delete` took the folder while it was empty
            path.parent.mkdir(parents=True, exist_ok=True)
            return path.open("xb")
    raise NibbleflowError(f"{path.parent} cannot be made a folder.")


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: file.read(HASH_BLOCK), b"")


def _remove_dead_drafts(folder: Path) -> None:
    """A live writer holds its draft's lock from before the first byte."""
    with suppress(FileNotFoundError):
        for path in folder.glob(f"{PARTIAL}*"):
            with suppress(OSError), path.open("rb") as file:
                if path.stat().st_size:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    path.unlink()


def _sync(folder: Path) -> None:
    with suppress(FileNotFoundError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
