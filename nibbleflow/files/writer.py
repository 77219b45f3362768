"""Writes safetensors shards a tensor at a time. Every tensor's place is fixed before the first is made."""

import json
import math
import os
import threading
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from nibbleflow.files.shards import INDEX, ITEM_BYTES, SINGLE

# Shards are small, because one file is written, hashed and uploaded by one thread.
SHARD_BYTES = 256 << 20
MOST_SHARDS = 128
TensorHeader = tuple[str, tuple[int, ...]]  # type and shape


def tensor_bytes(entry: TensorHeader) -> int:
    return math.prod(entry[1]) * ITEM_BYTES[entry[0]]


def total_bytes(headers: Mapping[str, TensorHeader]) -> int:
    """Return the size of all the tensors' data."""
    return sum(tensor_bytes(header) for header in headers.values())


class ShardWriter:
    """Made again on the same folder with the same entries, it keeps what was written before."""

    def __init__(self, folder: Path, entries: Mapping[str, TensorHeader]) -> None:
        self._places: dict[str, tuple[Path, int, int]] = {}
        self._unwritten = dict[Path, int]()
        self._lock = threading.Lock()
        groups = _group(entries)
        for number, names in enumerate(groups, 1):
            file = SINGLE if len(groups) == 1 else f"model-{number:05}-of-{len(groups):05}.safetensors"
            self._begin(folder / file, {name: entries[name] for name in names})
        if len(groups) > 1:
            shard_of = {name: path.name for name, (path, *_) in sorted(self._places.items())}
            index = {
                "metadata": {"total_size": sum(map(tensor_bytes, entries.values()))},
                "weight_map": shard_of,
            }
            (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")

    def write(self, contents: Mapping[str, NDArray[Any]], skip: int = 0) -> list[Path]:
        """Each contiguous array holds its tensor's bytes from byte `skip` on. Threads may call it at once.

        Returns the shards that this completes, if all of their bytes came through this writer.
        """
        completed = []
        for path, some in groupby(contents, lambda name: self._places[name][0]):
            names = list(some)
            with path.open("r+b") as file:
                for name in names:
                    _, start, end = self._places[name]
                    assert start + skip + contents[name].nbytes <= end, name
                    file.seek(start + skip)
                    file.write(contents[name].data)
            with self._lock:
                self._unwritten[path] -= sum(contents[name].nbytes for name in names)
                completed += [] if self._unwritten[path] else [path]
        return completed

    def fsync(self) -> None:
        for path in {path for path, *_ in self._places.values()}:
            with path.open("r+b") as file:
                os.fsync(file)

    def _begin(self, path: Path, entries: dict[str, TensorHeader]) -> None:
        spans = {}
        end = 0
        for name in sorted(entries, key=lambda name: -ITEM_BYTES[entries[name][0]]):  # keeps each aligned
            spans[name] = (end, end := end + tensor_bytes(entries[name]))
        listed = {
            n: {"dtype": entries[n][0], "shape": entries[n][1], "data_offsets": s} for n, s in spans.items()
        }
        header = json.dumps({"__metadata__": {"format": "pt"}, **listed}, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        base = 8 + len(header)
        self._places |= {name: (path, base + start, base + stop) for name, (start, stop) in spans.items()}
        self._unwritten[path] = end
        path.touch()
        with path.open("r+b") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(base + end)


def _group(entries: Mapping[str, TensorHeader]) -> list[list[str]]:
    """A module's tensors stay together, because converters read one shard at a time."""
    groups: list[list[str]] = [[]]
    size = 0
    last_module = ""
    limit = max(SHARD_BYTES, sum(map(tensor_bytes, entries.values())) // MOST_SHARDS)
    for name, entry in entries.items():
        module = name.rpartition(".")[0]
        if size and module != last_module and size + tensor_bytes(entry) > limit:
            groups.append([])
            size = 0
        groups[-1].append(name)
        size = size + tensor_bytes(entry)
        last_module = module
    return groups
