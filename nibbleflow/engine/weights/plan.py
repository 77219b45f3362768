"""Which bytes of which files feed each parameter. Made once for all checkpoints with the same headers."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.engine.weights.layout import Layout
from nibbleflow.engine.weights.sharding import ModelShard, Slices
from nibbleflow.files.hashing import HASH_BLOCK
from nibbleflow.files.shards import StoredTensor
from nibbleflow.formats.quantization import INPUT_SCALE, Nvfp4
from nibbleflow.formats.values import DTYPES
from nibbleflow.models.parameters import HEAD, Parameter

UNIT_BYTES = 192 << 20  # read and packed at a time; blocks on a unit's edge are read twice
WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
Block = tuple[str, int]  # a shard, and which HASH_BLOCK of it


class Stack:
    """Stored tensors of one type and shape, which one device operation collects from a unit's raw bytes."""

    def __init__(self, names: list[str], stored: Mapping[str, StoredTensor]) -> None:
        self.names = names
        self.stored = [stored[name] for name in names]

    def locate(self, position_of: Mapping[Block, int], device: torch.device) -> None:
        starts = [position_of[t.shard, t.start // HASH_BLOCK] + t.start % HASH_BLOCK for t in self.stored]
        self._first = starts[0]
        self._bytes = self.stored[0].end - self.stored[0].start
        self._word = math.gcd(8, self._bytes, *starts)
        self._starts = torch.tensor([start // self._word for start in starts], device=device)

    def collect(self, raw: torch.Tensor) -> torch.Tensor:
        dtype = DTYPES[self.stored[0].dtype]
        shape = self.stored[0].shape
        if len(self.stored) == 1 and self._first % dtype.itemsize == 0:
            found = raw[self._first : self._first + self._bytes]
        else:
            windows = raw.view(WORDS[self._word]).unfold(0, self._bytes // self._word, 1)
            found = windows[self._starts].view(-1).view(torch.uint8)
        return found.view(dtype).view(len(self.stored), *shape)


class StoredPart(NamedTuple):
    """One part of a parameter, for those of its experts that are stored alike."""

    part: int
    rows: slice
    experts: slice | list[int]
    stacks: list[Stack]  # one, or those that the format's `suffixes` name
    row_slices: Slices
    column_slices: Slices


class Unit(NamedTuple):
    blocks: list[Block]
    sources: list[tuple[Parameter, list[StoredPart]]]
    tied_head: Stack | None  # a stored copy of the embedding, to be compared with it


def plan_units(checkpoint: Checkpoint, layout: Layout, device: torch.device) -> list[Unit]:
    """The last unit only reads the blocks that no tensor needs, so that every byte gets hashed."""
    groups: list[list[tuple[Parameter, list[StoredPart]]]] = [[]]
    size = 0
    head = f"{HEAD}.weight"
    for parameter in layout.parameters:
        if not (sources := list(_sources(parameter, checkpoint, layout.shard))):
            continue  # a partial update leaves it as it is
        if size >= UNIT_BYTES:
            groups.append([])
            size = 0
        groups[-1].append((parameter, sources))
        size += sum(t.end - t.start for s in sources for stack in s.stacks for t in stack.stored)
    has_copy = checkpoint.description.architecture.tied_head and head in checkpoint.tensors
    units = [
        _unit(group, Stack([head], checkpoint.tensors) if has_copy and group is groups[0] else None, device)
        for group in groups
    ]
    every = {(shard.name, i) for shard in checkpoint.shards for i in range(-(-shard.size // HASH_BLOCK))}
    rest = sorted(every.difference(*(unit.blocks for unit in units)))
    step = -(-UNIT_BYTES // HASH_BLOCK)
    return units + [Unit(rest[start : start + step], [], None) for start in range(0, len(rest), step)]


def _sources(parameter: Parameter, checkpoint: Checkpoint, shard: ModelShard) -> Iterator[StoredPart]:
    stored = checkpoint.tensors
    quantization = checkpoint.description.quantization
    packed = checkpoint.description.packed_modules if parameter.quantizable else frozenset()
    is_scale = parameter.suffix == INPUT_SCALE
    plain = (
        quantization.tensor_names.input_scale
        if is_scale and isinstance(quantization, Nvfp4)
        else parameter.suffix
    )
    for number, (part, rows) in enumerate(parameter.part_rows()):
        modules = parameter.modules_of(part)
        alike = defaultdict(list)
        for expert, module in enumerate(modules):
            suffixes = quantization.suffixes if quantization and module in packed else (plain,)
            if f"{module}.{suffixes[0]}" in stored:
                alike[suffixes, stored[f"{module}.{suffixes[-1]}"].dtype].append(expert)
        for (suffixes, _), experts in alike.items():
            stacks = [Stack([f"{modules[e]}.{suffix}" for e in experts], stored) for suffix in suffixes]
            which = slice(None) if len(experts) == len(modules) else experts
            yield StoredPart(number, rows, which, stacks, *shard.slices(parameter, number))


def _unit(group: list[tuple[Parameter, list[StoredPart]]], head: Stack | None, device: torch.device) -> Unit:
    stacks = [stack for _, sources in group for source in sources for stack in source.stacks]
    stacks += [head] if head else []
    blocks = sorted(
        {
            (tensor.shard, block)
            for stack in stacks
            for tensor in stack.stored
            for block in range(tensor.start // HASH_BLOCK, (tensor.end - 1) // HASH_BLOCK + 1)
        }
    )
    position_of = {block: index * HASH_BLOCK for index, block in enumerate(blocks)}
    for stack in stacks:
        stack.locate(position_of, device)
    return Unit(blocks, group, head)
