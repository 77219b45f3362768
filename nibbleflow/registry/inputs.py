"""Question and calibration files, which may be in a bucket so that every host can read them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nibbleflow.errors import NibbleflowError
from nibbleflow.files.hashing import hash_file
from nibbleflow.files.tables import MAX_FILE_BYTES
from nibbleflow.registry.locate import is_bucket
from nibbleflow.registry.registry import Registry, model_key
from nibbleflow.registry.storage.location import open_storage
from nibbleflow.settings import work_folder


@contextmanager
def local_file(location: str | Path) -> Iterator[Path]:
    """Yield a local path to a file. An s3:// file is downloaded, and removed again afterwards."""
    if not is_bucket(str(location)):
        yield Path(location).expanduser()
        return
    prefix, _, name = str(location).rpartition("/")
    storage = open_storage(prefix)
    stored = storage.files("").get(name)
    if not stored:
        raise NibbleflowError(f"{location}: no such file.")
    _require_small(location, stored.size)
    with work_folder() as scratch:
        storage.download(name, scratch / name)
        yield scratch / name


def store_input_file(registry: Registry, name: str, path: Path) -> str:
    """Copy a local file into the store, unless it is there already, and return its address."""
    _require_small(path, path.stat().st_size)
    digest = hash_file(path).sha256[:32]
    prefix = model_key(name, "inputs", digest)
    key = f"{prefix}/{path.name}"
    if path.name not in registry.storage.files(prefix):
        registry.storage.write(key, path.read_bytes())
    return registry.storage.url(key)


def _require_small(location: str | Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise NibbleflowError(f"{location} is larger than {MAX_FILE_BYTES >> 30} GiB. Give a sample of it.")
