"""Sets the disk space and memory that a release needs beside what is free."""

import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from nibbleflow.lifecycle.dry_run.plan import Need

# For Python in the flow, Prefect's server and an engine. It is rounded from runs of small models.
PROCESS_BYTES = 1_500_000_000


class Write(NamedTuple):
    """Bytes that a release would put somewhere."""

    purpose: str
    place: Path | str  # a folder, or the address of a bucket
    size: int


def disk_needs(writes: list[Write]) -> list[Need]:
    """Add up the writes that share a file system or a bucket."""
    groups = defaultdict(list)
    for write in writes:
        if write.size:
            place = write.place
            groups[nearest_folder(place).stat().st_dev if isinstance(place, Path) else place].append(write)
    needs = []
    for group in groups.values():
        first = group[0].place
        needs.append(
            Need(
                purpose=_listed(write.purpose for write in group),
                place=_listed(str(write.place) for write in group),
                needed_bytes=sum(write.size for write in group),
                free_bytes=shutil.disk_usage(nearest_folder(first)).free if isinstance(first, Path) else None,
            )
        )
    return needs


def memory_need(purpose: str, size: int, is_on_gpu: bool) -> Need:
    """Describe the need for `size` bytes of tensors on the device."""
    if not is_on_gpu:
        free = psutil.virtual_memory().available
        return Need(purpose=purpose, place="RAM", needed_bytes=size + PROCESS_BYTES, free_bytes=free)
    # SGLang's or vLLM's own PyTorch may see a GPU that this one does not.
    free_on_gpu = torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else None
    return Need(purpose=purpose, place="each GPU", needed_bytes=size, free_bytes=free_on_gpu)


def nearest_folder(path: Path) -> Path:
    """Return the path, or else the closest of its parents that exists."""
    return next(folder for folder in (path, *path.parents) if folder.exists())


def _listed(names: Iterable[str]) -> str:
    *others, last = dict.fromkeys(names)
    return f"{', '.join(others)} and {last}" if others else last
