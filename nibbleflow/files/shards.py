"""Finds a checkpoint's safetensors files and reads their headers."""

import math
import re
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import orjson

from nibbleflow.errors import CheckpointError, Fault
from nibbleflow.files.small import parse_json, read_small_file, why_unreadable

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
NUMBERED = re.compile(r"(.*?)(\d+)-of-(\d{1,6})\.safetensors")
ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64"), 8),
}


class StoredTensor(NamedTuple):
    shard: str
    dtype: str
    shape: tuple[int, ...]
    start: int  # in the file
    end: int


class Shard(NamedTuple):
    name: str
    size: int
    header: bytes


class Index(NamedTuple):
    shard_of: dict[str, str]
    shards: frozenset[str]


def read_index(folder: Path) -> bytes | None:
    return read_small_file(folder, INDEX)


@lru_cache(maxsize=2)
def parse_index(content: bytes) -> Index:
    """Cached by content: a trainer's checkpoints all have the same one, and it can be megabytes."""
    shard_of = parse_json(Path(), INDEX, content).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(name, str) for name in shard_of.values()):
        raise CheckpointError(Path(), [Fault(INDEX, "has no weight_map from tensors to files")])
    shards = frozenset(shard_of.values())
    if outside := [name for name in shards if Path(name).name != name or name in ("", "..")]:
        raise CheckpointError(Path(), [Fault(INDEX, f"names {outside[0]!r}, which is not in the folder")])
    return Index(shard_of, shards)


def shard_names(folder: Path, present: Collection[str]) -> list[str]:
    """The shards that must exist, given the names in the folder: by index, and by their own numbering."""
    if (content := read_index(folder)) is not None:
        try:
            names = set(parse_index(content).shards)
        except CheckpointError as error:
            raise CheckpointError(folder, error.faults) from None
    elif SINGLE in present:
        names = {SINGLE}
    else:
        names = weight_files(present)
    if not names:
        pickled = any(name.endswith((".bin", ".pt", ".pth")) for name in present)
        problem = "missing; pickled weights are never loaded, so convert them" if pickled else "missing"
        raise CheckpointError(folder, [Fault(SINGLE, problem)])
    return sorted(names | _implied_by_numbering(names))


def weight_files(present: Collection[str]) -> set[str]:
    return {name for name in present if name.endswith(".safetensors") and not name.startswith(".")}


def _implied_by_numbering(names: set[str]) -> set[str]:
    series: dict[tuple[str, int, str], set[int]] = {}
    for match in filter(None, map(NUMBERED.fullmatch, names)):
        series.setdefault((match[1], len(match[2]), match[3]), set()).add(int(match[2]))
    implied = set()
    for (stem, digits, total), numbers in series.items():
        if sum(len(found) for key, found in series.items() if key[::2] == (stem, total)) < int(total):
            first = 0 if 0 in numbers else 1
            implied |= {
                f"{stem}{n:0{digits}}-of-{total}.safetensors" for n in range(first, first + int(total))
            }
    return implied


def read_shard(path: Path) -> Shard:
    """Raises ValueError saying what the file is instead."""
    if problem := why_unreadable(path):
        raise ValueError(problem)
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(64)
        length = int.from_bytes(start[:8], "little")
        if not start:
            raise ValueError("empty")
        if start.startswith(b"version https://git-lfs"):
            raise ValueError("a Git LFS pointer, not the weights; run `git lfs pull`")
        if length > MAX_HEADER_BYTES:
            raise ValueError("a web page" if start.lstrip().startswith(b"<") else "not a safetensors file")
        if 8 + length > size:
            raise ValueError(f"cut short inside its header, at {size:,} bytes")
        file.seek(8)
        return Shard(path.name, size, file.read(length))


def parse_header(shard: Shard) -> dict[str, StoredTensor]:
    """Raises ValueError unless the tensors tile the rest of the file exactly."""
    base = 8 + len(shard.header)
    tensors = {}
    try:
        entries = orjson.loads(shard.header)
        entries.pop("__metadata__", None)
        for name, entry in entries.items():
            (start, end) = entry["data_offsets"]
            shape = tuple(entry["shape"])
            if end - start != math.prod(shape) * ITEM_BYTES[entry["dtype"]] or not isinstance(start, int):
                raise ValueError(f"{name} has a size that its shape and type do not give")
            tensors[name] = StoredTensor(shard.name, entry["dtype"], shape, base + start, base + end)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"its header is damaged ({error})") from None
    position = base
    for start, end in sorted((tensor.start, tensor.end) for tensor in tensors.values()):
        if start != position:
            raise ValueError(f"its tensors overlap or leave a gap at byte {position:,}")
        position = end
    if position != shard.size:
        raise ValueError(f"{shard.size:,} bytes, but its header describes {position:,}")
    return tensors
