"""A folder that appears only when it is whole."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from nibbleflow.errors import NibbleflowError, UsageError


def require_vacant(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{target} already exists and is not an empty folder. Choose another, or remove it.")


def require_room(target: Path, size: int) -> None:
    if (free := shutil.disk_usage(target.parent).free) < size:
        raise NibbleflowError(
            f"{target} needs {size / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} GB free."
        )


@contextmanager
def new_folder(target: Path, size: int) -> Iterator[Path]:
    """Yields a hidden sibling to fill with about `size` bytes, and renames it if nothing is raised."""
    require_vacant(target)
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    require_room(target, size)
    draft = target.with_name(f".{target.name}.partial-{uuid4().hex[:8]}")
    draft.mkdir()
    try:
        yield draft
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
