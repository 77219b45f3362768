"""A folder that appears only when it is whole."""

import fcntl
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from nibbleflow.errors import NibbleflowError, UsageError

log = logging.getLogger(__name__)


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


@contextmanager
def resumable_folder(target: Path, keep: Callable[[BaseException], bool], wait: bool) -> Iterator[Path]:
    """Like `new_folder`, but the draft outlasts a kill, and errors that `keep` accepts."""
    require_vacant(target)
    draft = staging_path(target)
    with _locked(draft, target, wait):
        try:
            require_vacant(target)
            yield draft
        except BaseException as error:
            if keep(error):
                log.info("The same command will carry on from %s", draft)
            else:
                shutil.rmtree(draft)
            raise
        draft.rename(target.resolve())


def staging_path(target: Path) -> Path:
    return target.resolve().with_name(f".{target.resolve().name}.partial")


@contextmanager
def _locked(draft: Path, target: Path, wait: bool) -> Iterator[None]:
    while True:
        draft.mkdir(parents=True, exist_ok=True)
        lock = os.open(draft, os.O_RDONLY)
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise NibbleflowError(f"Another process is writing {target}.") from None
            is_current = False
            with suppress(FileNotFoundError):  # its last holder may have renamed or removed it
                is_current = os.path.samestat(os.fstat(lock), draft.stat())
            if is_current:
                yield
                return
        finally:
            os.close(lock)
