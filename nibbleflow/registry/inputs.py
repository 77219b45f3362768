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
def local_file(where: str | Path) -> Iterator[Path]:
    if not is_bucket(str(where)):
        yield Path(where).expanduser()
        return
    prefix, _, name = str(where).rpartition("/")
    storage = open_storage(prefix)
    if not (stored := storage.files("").get(name)):
        raise NibbleflowError(f"{where}: no such file.")
    _require_small(where, stored.size)
    with work_folder() as work:
        storage.download(name, work / name)
        yield work / name


def share_file(registry: Registry, name: str, path: Path) -> str:
    """Returns its address in the store."""
    _require_small(path, path.stat().st_size)
    key = model_key(name, "inputs", hash_file(path).sha256[:32], path.name)
    if path.name not in registry.storage.files(key.rpartition("/")[0]):
        registry.storage.write(key, path.read_bytes())
    return registry.storage.url(key)


def _require_small(where: str | Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise NibbleflowError(f"{where} is larger than {MAX_FILE_BYTES >> 30} GiB. Give a sample of it.")
