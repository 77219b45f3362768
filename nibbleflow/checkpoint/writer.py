"""Writes safetensors shards a tensor at a time. Every tensor's place is fixed before the first is made."""

import json
import math
import os
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from nibbleflow.checkpoint.shards import INDEX, ITEM_BYTES, SINGLE

SHARD_BYTES = 1 << 30  # small enough that hashing and uploading a checkpoint go in parallel
Entry = tuple[str, tuple[int, ...]]  # type and shape


def size_of(entry: Entry) -> int:
    return math.prod(entry[1]) * ITEM_BYTES[entry[0]]


class ShardWriter:
    """Made again on the same folder with the same entries, it keeps what was written before."""

    def __init__(self, folder: Path, entries: Mapping[str, Entry]) -> None:
        self._places: dict[str, tuple[Path, int, int]] = {}
        groups = _group(entries)
        for number, names in enumerate(groups, 1):
            file = SINGLE if len(groups) == 1 else f"model-{number:05}-of-{len(groups):05}.safetensors"
            self._begin(folder / file, {name: entries[name] for name in names})
        if len(groups) > 1:
            shard_of = {name: path.name for name, (path, *_) in sorted(self._places.items())}
            index = {"metadata": {"total_size": sum(map(size_of, entries.values()))}, "weight_map": shard_of}
            (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")

    def write(self, contents: Mapping[str, NDArray[Any]], skip: int = 0) -> None:
        """Each contiguous array holds its tensor's bytes from byte `skip` on. Threads may call it at once."""
        for path, names in groupby(contents, lambda name: self._places[name][0]):
            with path.open("r+b") as file:
                for name in names:
                    _, start, end = self._places[name]
                    assert start + skip + contents[name].nbytes <= end, name
                    file.seek(start + skip)
                    file.write(contents[name].data)

    def make_durable(self) -> None:
        for path in {path for path, *_ in self._places.values()}:
            with path.open("r+b") as file:
                os.fsync(file)

    def _begin(self, path: Path, entries: dict[str, Entry]) -> None:
        spans, end = {}, 0
        for name in sorted(entries, key=lambda name: -ITEM_BYTES[entries[name][0]]):  # keeps each aligned
            spans[name] = (end, end := end + size_of(entries[name]))
        listed = {
            n: {"dtype": entries[n][0], "shape": entries[n][1], "data_offsets": s} for n, s in spans.items()
        }
        header = json.dumps({"__metadata__": {"format": "pt"}, **listed}, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        base = 8 + len(header)
        self._places |= {name: (path, base + start, base + stop) for name, (start, stop) in spans.items()}
        path.touch()
        with path.open("r+b") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(base + end)


def _group(entries: Mapping[str, Entry]) -> list[list[str]]:
    """A module's tensors stay together, because converters read one shard at a time."""
    groups: list[list[str]] = [[]]
    size, last_module = 0, ""
    for name, entry in entries.items():
        module = name.rpartition(".")[0]
        if size and module != last_module and size + size_of(entry) > SHARD_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(name)
        size, last_module = size + size_of(entry), module
    return groups
