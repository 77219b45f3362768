"""Storage in a folder."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from nibbleflow.errors import NibbleflowError, UsageError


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

    def create(self, key: str, content: bytes) -> bool:
        with self._draft(key) as draft:
            draft.write_bytes(content)
            _sync(draft)
            try:
                os.link(draft, self._root / key)  # unlike a rename, this never replaces
            except FileExistsError:
                return False
        return True

    def upload(self, key: str, path: Path) -> None:
        with self._draft(key) as draft:
            shutil.copyfile(path, draft)
            _sync(draft)
            draft.replace(self._root / key)

    def download(self, key: str, path: Path) -> None:
        if not (self._root / key).is_file():
            raise NibbleflowError(f"{self.url(key)} is missing from the store.")
        shutil.copyfile(self._root / key, path)

    def files(self, prefix: str) -> dict[str, int]:
        return {entry.name: entry.stat().st_size for entry in self._entries(prefix) if entry.is_file()}

    def folders(self, prefix: str) -> list[str]:
        return [entry.name for entry in self._entries(prefix) if entry.is_dir()]

    def _entries(self, prefix: str) -> list[Path]:
        folder = self._root / prefix
        return (
            sorted(path for path in folder.iterdir() if not path.name.startswith("."))
            if folder.is_dir()
            else []
        )

    @contextmanager
    def _draft(self, key: str) -> Iterator[Path]:
        draft = (self._root / key).with_name(f".partial-{uuid4().hex}")
        draft.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            _sync(draft.parent)
        finally:
            draft.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
