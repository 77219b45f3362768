"""Reads a model folder's small files, and says why one cannot be read."""

from pathlib import Path
from typing import Any

import orjson

from nibbleflow.errors import CheckpointError, Fault


def why_unreadable(path: Path) -> str | None:
    """Why `path` is not a regular file, if it isn't."""
    if path.is_file():
        return None
    if path.exists():
        return "not a regular file"
    return f"a dangling link to {path.readlink()}" if path.is_symlink() else "missing"


def read_small_file(folder: Path, name: str) -> bytes | None:
    path = folder / name
    if (problem := why_unreadable(path)) == "missing":
        return None
    if problem:
        raise CheckpointError(folder, [Fault(name, problem)])
    return path.read_bytes()


def parse_json(folder: Path, name: str, content: bytes) -> dict[str, Any]:
    try:
        value = orjson.loads(content.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise CheckpointError(folder, [Fault(name, f"not valid JSON ({error})")]) from None
    if not isinstance(value, dict):
        raise CheckpointError(folder, [Fault(name, "not a JSON object")])
    return value


def read_json(folder: Path, name: str) -> dict[str, Any] | None:
    content = read_small_file(folder, name)
    return None if content is None else parse_json(folder, name, content)
