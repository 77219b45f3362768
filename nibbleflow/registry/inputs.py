"""Reads question and calibration files, and keeps copies in the store so that every host can."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from nibbleflow.errors import NibbleflowError
from nibbleflow.files.hashing import hash_file
from nibbleflow.files.tables import MAX_FILE_BYTES
from nibbleflow.registry.locate import is_bucket
from nibbleflow.registry.registry import Registry, model_key
from nibbleflow.registry.storage.location import open_storage
from nibbleflow.settings import work_folder

STORED_INPUT = re.compile(r"/(?P<key>models/[^/]+/inputs/(?P<digest>[0-9a-f]{32})/[^/]+)$")


@contextmanager
def local_file(location: str | Path) -> Iterator[Path]:
    """Yield a local path to a file. An s3:// file is downloaded, and removed again afterwards."""
    if not is_bucket(str(location)):
        yield _checked(location, Path(location).expanduser())
        return
    prefix, _, name = str(location).rpartition("/")
    storage = open_storage(prefix)
    stored = storage.files("", hidden=True).get(name)
    if not stored:
        raise NibbleflowError(f"{location}: no such file.")
    _require_small(location, stored.size)
    with work_folder() as scratch:
        storage.download(name, scratch / name)
        yield _checked(location, scratch / name)


def store_input_files(registry: Registry, name: str, locations: Iterable[str]) -> dict[str, str]:
    """Copy the local ones among these files into the store, and return the key of each one's copy.

    A file that is such a copy already, as in a nightly run's release, is listed with its own key.
    """
    keys = {}
    for location in locations:
        stored = STORED_INPUT.search(location)
        if stored and registry.storage.url(stored["key"]) == location:
            keys[location] = stored["key"]
        elif is_local_file(location):
            keys[location] = _store_file(registry, name, Path(location))
    return keys


def is_local_file(location: str) -> bool:
    """Say whether a release's option names a file on this host. It has made such paths absolute."""
    return Path(location).is_absolute() and Path(location).is_file()


def copy_urls(registry: Registry, keys: Mapping[str, str]) -> dict[str, str]:
    """Turn the keys of stored copies into their addresses in the store, wherever that is now."""
    return {location: registry.storage.url(key) for location, key in keys.items()}


def _store_file(registry: Registry, name: str, path: Path) -> str:
    """Copy a file into the store, unless it is there whole, and return its key."""
    _require_small(path, path.stat().st_size)
    key = model_key(name, "inputs", _digest(path), path.name)
    content = path.read_bytes()
    if registry.storage.read(key) != content:
        registry.storage.write(key, content)
    return key


def _checked(location: str | Path, path: Path) -> Path:
    """Refuse a damaged copy from the store: one that is cut short would only seem to have fewer rows."""
    stored = STORED_INPUT.search(str(location))
    if stored and path.is_file() and _digest(path) != stored["digest"]:
        raise NibbleflowError(
            f"{location} is damaged: it is not what was stored. Release again with the original file."
        )
    return path


def _digest(path: Path) -> str:
    return hash_file(path).sha256[:32]


def _require_small(location: str | Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise NibbleflowError(f"{location} is larger than {MAX_FILE_BYTES >> 30} GiB. Give a sample of it.")
