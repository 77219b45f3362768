"""Reads the headers of safetensors files, and their index."""

import math
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import orjson

from nibbleflow.errors import CheckpointError, Fault
from nibbleflow.files.small import parse_json, why_unreadable

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64"), 8),
}

# The same types, as torch spells them.
SAFETENSORS_DTYPES = {
    "bool": "BOOL",
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
}


class StoredTensor(NamedTuple):
    """A tensor's dtype and shape, and where its bytes lie."""

    shard: str
    dtype: str
    shape: tuple[int, ...]
    start: int  # byte offsets in the file
    end: int


class Shard(NamedTuple):
    """A safetensors file, with its unparsed header."""

    name: str
    size: int
    header: bytes


class Index(NamedTuple):
    """The parsed model.safetensors.index.json: each tensor's shard, and all the shards' names."""

    shard_of: dict[str, str]
    shards: frozenset[str]


@lru_cache(maxsize=2)
def parse_index(content: bytes) -> Index:
    """Parse an index, refusing shard names that leave the folder.

    It is cached by content: a trainer's checkpoints all have the same index, and it can be megabytes.
    """
    shard_of = parse_json(Path(), INDEX, content).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(name, str) for name in shard_of.values()):
        raise CheckpointError(Path(), [Fault(INDEX, "has no weight_map from tensors to files")])
    shards = frozenset(shard_of.values())
    if outside := [name for name in shards if Path(name).name != name or name in ("", "..")]:
        raise CheckpointError(Path(), [Fault(INDEX, f"names {outside[0]!r}, which is not in the folder")])
    return Index(shard_of, shards)


def read_shard(path: Path) -> Shard:
    """Read a shard's header, raising ValueError that says what the file is if it is no shard."""
    if problem := why_unreadable(path):
        raise ValueError(problem)
    size = path.stat().st_size
    with path.open("rb") as file:
        prefix = file.read(64)
        header_size = int.from_bytes(prefix[:8], "little")
        if not prefix:
            raise ValueError("empty")
        if prefix.startswith(b"version https://git-lfs"):
            raise ValueError("a Git LFS pointer, not the weights; run `git lfs pull`")
        if header_size > MAX_HEADER_BYTES:
            raise ValueError("a web page" if prefix.lstrip().startswith(b"<") else "not a safetensors file")
        if 8 + header_size > size:
            raise ValueError(f"cut short inside its header, at {size:,} bytes")
        file.seek(8)
        return Shard(path.name, size, file.read(header_size))


def parse_header(shard: Shard) -> dict[str, StoredTensor]:
    """Return a shard's tensors, raising ValueError unless they tile the rest of the file exactly."""
    tensors = parse_tensors(shard.name, shard.header)
    size = max((tensor.end for tensor in tensors.values()), default=8 + len(shard.header))
    if size != shard.size:
        raise ValueError(f"{shard.size:,} bytes, but its header describes {size:,}")
    return tensors


def parse_tensors(shard_name: str, header: bytes) -> dict[str, StoredTensor]:
    """Return the tensors that a header lists, raising ValueError unless they follow it without a gap."""
    data_start = 8 + len(header)
    tensors = {}
    try:
        entries = orjson.loads(header)
        entries.pop("__metadata__", None)
        for name, entry in entries.items():
            start, end = entry["data_offsets"]
            shape = tuple(entry["shape"])
            if end - start != math.prod(shape) * ITEM_BYTES[entry["dtype"]] or not isinstance(start, int):
                raise ValueError(f"{name} has a size that its shape and type do not give")
            tensors[name] = StoredTensor(
                shard_name, entry["dtype"], shape, data_start + start, data_start + end
            )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"its header is damaged ({error})") from None
    position = data_start
    for start, end in sorted((tensor.start, tensor.end) for tensor in tensors.values()):
        if start != position or end < start:
            raise ValueError(f"its tensors overlap or leave a gap at byte {position:,}")
        position = end
    return tensors
