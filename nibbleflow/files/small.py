"""Reads a model folder's small files, and says why one cannot be read."""

import json
from pathlib import Path
from typing import Any

from nibbleflow.errors import CheckpointError, Fault


def why_unreadable(path: Path) -> str | None:
    """Say why `path` is not a regular file, or return None if it is one."""
    if path.is_file():
        return None
    if path.exists():
        return "not a regular file"
    return f"a dangling link to {path.readlink()}" if path.is_symlink() else "missing"


def read_small_file(folder: Path, name: str) -> bytes | None:
    """Return a file's bytes, or None if it is missing. Raise CheckpointError if it is no regular file."""
    path = folder / name
    problem = why_unreadable(path)
    if problem == "missing":
        return None
    if problem:
        raise CheckpointError(folder, [Fault(name, problem)])
    return path.read_bytes()


def parse_json(folder: Path, name: str, content: bytes) -> dict[str, Any]:
    """Parse a JSON object that may start with a byte order mark. `folder` and `name` are for messages."""
    try:
        value = json.loads(content.decode("utf-8-sig"))  # which takes the Infinity that Python writes
    except (ValueError, RecursionError) as error:
        raise CheckpointError(folder, [Fault(name, f"not valid JSON ({error})")]) from None
    if not isinstance(value, dict):
        raise CheckpointError(folder, [Fault(name, "not a JSON object")])
    return value


def read_json(folder: Path, name: str) -> dict[str, Any] | None:
    """Read a JSON object from a file, or return None if the file is missing."""
    content = read_small_file(folder, name)
    return None if content is None else parse_json(folder, name, content)
