"""Writes safetensors shards a tensor at a time. Every tensor's offset is fixed before the first is made."""

import json
import math
import os
import threading
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from nibbleflow.files.shards import INDEX, ITEM_BYTES, SINGLE

# Shards are small, because one file is written, hashed and uploaded by one thread.
SHARD_BYTES = 256 << 20
MAX_SHARDS = 128  # beyond about this many, shards grow instead
TensorHeader = tuple[str, tuple[int, ...]]  # dtype and shape


class _Location(NamedTuple):
    """A tensor's shard, and its byte offsets in that file."""

    path: Path
    start: int
    end: int


def tensor_bytes(header: TensorHeader) -> int:
    """Return the size of one tensor's data."""
    dtype, shape = header
    return math.prod(shape) * ITEM_BYTES[dtype]


def total_bytes(headers: Mapping[str, TensorHeader]) -> int:
    """Return the size of all the tensors' data."""
    return sum(tensor_bytes(header) for header in headers.values())


class ShardWriter:
    """Lays out shards and their index, and then takes the tensors' bytes in any order.

    A new writer on the same folder with the same headers keeps what was written before.
    """

    def __init__(self, folder: Path, headers: Mapping[str, TensorHeader]) -> None:
        self._locations: dict[str, _Location] = {}
        self._unwritten_bytes: dict[Path, int] = {}
        self._lock = threading.Lock()
        shards = _split_into_shards(headers)
        for number, names in enumerate(shards, 1):
            file = SINGLE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
            self._create_shard(folder / file, {name: headers[name] for name in names})
        if len(shards) > 1:
            weight_map = {name: location.path.name for name, location in sorted(self._locations.items())}
            index = {"metadata": {"total_size": total_bytes(headers)}, "weight_map": weight_map}
            (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")

    def write(self, tensors: Mapping[str, NDArray[Any]], byte_offset: int = 0) -> list[Path]:
        """Write each contiguous array as its tensor's bytes from `byte_offset` on. This is thread-safe.

        Return the shards that this completes, if all of their bytes came through this writer.
        """
        completed = []
        for path, group in groupby(tensors, lambda name: self._locations[name].path):
            names = list(group)
            with path.open("r+b") as file:
                for name in names:
                    _, start, end = self._locations[name]
                    assert start + byte_offset + tensors[name].nbytes <= end, name
                    file.seek(start + byte_offset)
                    file.write(tensors[name].data)
            with self._lock:
                self._unwritten_bytes[path] -= sum(tensors[name].nbytes for name in names)
                if not self._unwritten_bytes[path]:
                    completed.append(path)
        return completed

    def fsync(self) -> None:
        """Flush every shard to the disk."""
        for path in {location.path for location in self._locations.values()}:
            with path.open("r+b") as file:
                os.fsync(file)

    def _create_shard(self, path: Path, headers: dict[str, TensorHeader]) -> None:
        """Write a shard's header and set its length, leaving any data that the file already holds."""
        entries: dict[str, dict[str, Any]] = {}
        data_size = 0
        # The widest dtypes go first, which keeps each tensor aligned.
        for name in sorted(headers, key=lambda name: -ITEM_BYTES[headers[name][0]]):
            dtype, shape = headers[name]
            end = data_size + tensor_bytes(headers[name])
            entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": (data_size, end)}
            data_size = end
        encoded = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
        encoded += b" " * (-len(encoded) % 8)
        data_start = 8 + len(encoded)
        for name, entry in entries.items():
            start, end = entry["data_offsets"]
            self._locations[name] = _Location(path, data_start + start, data_start + end)
        self._unwritten_bytes[path] = data_size
        path.touch()
        with path.open("r+b") as file:
            file.write(len(encoded).to_bytes(8, "little") + encoded)
            file.truncate(data_start + data_size)


def _split_into_shards(headers: Mapping[str, TensorHeader]) -> list[list[str]]:
    """List each shard's tensors. A module's stay together, because converters read one shard at a time."""
    shards: list[list[str]] = [[]]
    shard_size = 0
    last_module = ""
    max_shard_size = max(SHARD_BYTES, total_bytes(headers) // MAX_SHARDS)
    for name, header in headers.items():
        module = name.rpartition(".")[0]
        if shard_size and module != last_module and shard_size + tensor_bytes(header) > max_shard_size:
            shards.append([])
            shard_size = 0
        shards[-1].append(name)
        shard_size += tensor_bytes(header)
        last_module = module
    return shards
