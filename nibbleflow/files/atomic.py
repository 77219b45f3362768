"""Creates files and folders atomically: each is filled under a hidden name, and renamed once it is whole."""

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


def require_empty_or_absent(target: Path) -> None:
    """Raise UsageError unless `target` is absent or an empty folder."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{target} already exists and is not an empty folder. Choose another, or remove it.")


def require_disk_space(target: Path, size: int) -> None:
    """Raise NibbleflowError unless the disk of `target` has `size` bytes free."""
    free_bytes = shutil.disk_usage(target.parent).free
    if free_bytes < size:
        raise NibbleflowError(
            f"{target} needs {size / 1e9:.1f} GB, and its disk has {free_bytes / 1e9:.1f} GB free."
        )


def write_to_cache(path: Path, content: bytes) -> None:
    """Write a small file atomically, ignoring failure: a read-only cache still serves what it has."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid4().hex}")
        draft.write_bytes(content)
        draft.replace(path)


@contextmanager
def new_folder(target: Path, size: int) -> Iterator[Path]:
    """Yield a hidden sibling to fill with about `size` bytes, and rename it if nothing is raised."""
    require_empty_or_absent(target)
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    require_disk_space(target, size)
    staging = target.with_name(f".{target.name}.partial-{uuid4().hex[:8]}")
    staging.mkdir()
    try:
        yield staging
        staging.rename(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def resumable_folder(
    target: Path, should_keep: Callable[[BaseException], bool], wait: bool
) -> Iterator[Path]:
    """Yield a locked staging folder, and rename it to `target` if nothing is raised.

    Unlike `new_folder`'s, it outlasts a kill, and any error that `should_keep` accepts. If another process
    holds the lock, `wait` decides between waiting and raising.
    """
    require_empty_or_absent(target)
    staging = staging_path(target)
    with _locked(staging, f"writing {target}", wait):
        try:
            require_empty_or_absent(target)
            yield staging
        except BaseException as error:
            if should_keep(error) and any(staging.iterdir()):
                log.info("The same command will carry on from %s", staging)
            else:
                shutil.rmtree(staging)
            raise
        staging.rename(target.resolve())


def staging_path(target: Path) -> Path:
    """Return the hidden sibling in which `resumable_folder` builds `target`."""
    return target.resolve().with_name(f".{target.resolve().name}.partial")


@contextmanager
def taking_turns(lock_folder: Path, activity: str) -> Iterator[None]:
    """Hold a lock that the system frees if its holder dies. A waiter logs the holder's `activity`."""
    with _locked(lock_folder, activity, wait=True):
        try:
            yield
        finally:
            shutil.rmtree(lock_folder, ignore_errors=True)


@contextmanager
def _locked(staging: Path, activity: str, wait: bool) -> Iterator[None]:
    """Create the folder if need be, and hold an exclusive lock on it."""
    while True:
        staging.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            staging.mkdir()
        try:
            lock = os.open(staging, os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            if staging.is_symlink():
                raise
            continue  # its holder has just finished
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not wait:
                    raise NibbleflowError(f"Another process is {activity}.") from None
                log.info("Waiting for another process on this host, which is %s", activity)
                fcntl.flock(lock, fcntl.LOCK_EX)
            is_current = False
            with suppress(FileNotFoundError):  # its last holder may have renamed or removed it
                is_current = os.path.samestat(os.fstat(lock), staging.stat())
            if is_current:
                yield
                return
        finally:
            os.close(lock)
