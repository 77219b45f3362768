"""What a registry needs from a place to keep files."""

from pathlib import Path
from typing import Protocol

from nibbleflow.errors import UsageError

S3_SCHEME = "s3://"


class Storage(Protocol):
    """Keys are paths with slashes. An object is either whole or absent."""

    def url(self, key: str) -> str: ...

    def local_path(self, key: str) -> Path | None:
        """Where a key can be read without a download, if anywhere."""

    def read(self, key: str) -> bytes | None: ...

    def create(self, key: str, content: bytes) -> bool:
        """False if the key exists. Among racing calls exactly one wins."""

    def upload(self, key: str, path: Path) -> None: ...

    def download(self, key: str, path: Path) -> None: ...

    def files(self, prefix: str) -> dict[str, int]:
        """The names and sizes directly under `prefix`."""

    def folders(self, prefix: str) -> list[str]: ...


def open_storage(location: str) -> Storage:
    if location.lower().startswith(S3_SCHEME):
        from nibbleflow.registry.s3 import S3Storage

        return S3Storage(location)
    if "://" in location or not location:
        raise UsageError(f"A store is a folder or s3://BUCKET/PREFIX, not {location!r}.")
    from nibbleflow.registry.local import FolderStorage

    return FolderStorage(Path(location).expanduser().absolute())
