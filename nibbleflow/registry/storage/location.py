"""Opens the storage that a location names."""

from pathlib import Path

from nibbleflow.errors import UsageError
from nibbleflow.registry.storage.interface import S3_SCHEME, Storage


def open_storage(location: str) -> Storage:
    """Open a folder or an s3:// prefix. boto3 is imported only for the latter."""
    if location.lower().startswith(S3_SCHEME):
        from nibbleflow.registry.storage.s3 import S3Storage

        return S3Storage(location)
    if "://" in location or not location:
        raise UsageError(f"A store is a folder or s3://BUCKET/PREFIX, not {location!r}.")
    from nibbleflow.registry.storage.folder import FolderStorage

    return FolderStorage(Path(location).expanduser().absolute())
