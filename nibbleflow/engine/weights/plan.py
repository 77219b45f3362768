"""Plans which bytes of which files feed each parameter. Checkpoints with the same headers share a plan."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.engine.weights.layout import Layout
from nibbleflow.engine.weights.parts import ExpertIndex, Part, Stack, index_experts
from nibbleflow.files.hashing import HASH_BLOCK
from nibbleflow.files.shards import StoredTensor
from nibbleflow.formats.quantization import INPUT_SCALE, Nvfp4, Quantization
from nibbleflow.formats.values import DTYPES
from nibbleflow.models.parameters import Parameter

UNIT_BYTES = 192 << 20  # read and packed at a time; blocks on a unit's edge are read twice
MAX_REREAD_FRACTION = 0.25  # of a stack of experts, beyond which it joins the unit before it
WORD_DTYPES = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}  # by size in bytes
FileBlock = tuple[str, int]  # a safetensors file's name, and which HASH_BLOCK of it


class TensorStack:
    """Stored tensors of one dtype and shape, which one device operation gathers from a unit's raw bytes."""

    def __init__(self, names: list[str], stored: Mapping[str, StoredTensor]) -> None:
        self.names = names
        self.stored = [stored[name] for name in names]

    def locate(self, block_offsets: Mapping[FileBlock, int], device: torch.device) -> None:
        """Work out where the tensors lie in a unit's raw bytes, from where its blocks do."""
        offsets = [
            block_offsets[tensor.shard, tensor.start // HASH_BLOCK] + tensor.start % HASH_BLOCK
            for tensor in self.stored
        ]
        self._first_offset = offsets[0]
        self._tensor_bytes = self.stored[0].end - self.stored[0].start
        # The widest word that all are aligned to.
        self._word_bytes = math.gcd(8, self._tensor_bytes, *offsets)
        self._word_offsets = torch.tensor([offset // self._word_bytes for offset in offsets], device=device)

    def gather(self, raw: torch.Tensor) -> Stack:
        """Take the tensors out of a unit's raw bytes. A single aligned tensor is a view of `raw`."""
        dtype = DTYPES[self.stored[0].dtype]
        shape = self.stored[0].shape
        if len(self.stored) == 1 and self._first_offset % dtype.itemsize == 0:
            data = raw[self._first_offset : self._first_offset + self._tensor_bytes]
        else:
            words = raw.view(WORD_DTYPES[self._word_bytes])
            windows = words.unfold(0, self._tensor_bytes // self._word_bytes, 1)
            data = windows[self._word_offsets].view(-1).view(torch.uint8)
        return Stack(self.names, data.view(dtype).view(len(self.stored), *shape))


class StoredPart(NamedTuple):
    """A `Part` that is still in its files, for those experts that are stored alike."""

    part_index: int
    rows: slice
    experts: ExpertIndex
    format: Quantization | None
    stacks: list[TensorStack]

    def gather(self, raw: torch.Tensor) -> Part:
        stacks = [stack.gather(raw) for stack in self.stacks]
        return Part(self.part_index, self.rows, self.experts, self.format, stacks)


StoredParameter = tuple[Parameter, list[StoredPart]]


class LoadUnit(NamedTuple):
    """Parameters that are read and packed together, and the blocks that hold them."""

    blocks: list[FileBlock]
    parameters: list[StoredParameter]
    tied_head: TensorStack | None  # a stored copy of the embedding, to be compared with it


def count_blocks(num_bytes: int) -> int:
    """Return the number of blocks that hold so many bytes. The last one may be short."""
    return -(-num_bytes // HASH_BLOCK)


def plan_units(checkpoint: Checkpoint, layout: Layout, device: torch.device) -> list[LoadUnit]:
    """Divide a load into units of about UNIT_BYTES.

    The last units only read the blocks that no tensor needs, so that every byte gets hashed.
    """
    groups: list[list[StoredParameter]] = [[]]
    group_blocks: list[set[FileBlock]] = [set()]
    group_bytes = 0
    for parameter in layout.parameters:
        parts = list(_stored_parts(parameter, checkpoint))
        if not parts:
            continue  # a partial update leaves it as it is
        tensors = [tensor for part in parts for stack in part.stacks for tensor in stack.stored]
        blocks = _blocks_of(tensors)
        # Files are sorted by name, so each expert's down projection lies between two others' gate and up.
        num_shared = len(blocks & group_blocks[-1])
        is_interleaved = parameter.experts and num_shared > MAX_REREAD_FRACTION * len(blocks)
        if group_bytes >= UNIT_BYTES and not is_interleaved:
            groups.append([])
            group_blocks.append(set())
            group_bytes = 0
        groups[-1].append((parameter, parts))
        group_bytes += sum(tensor.end - tensor.start for tensor in tensors)
        group_blocks[-1] |= blocks

    head_name = f"{checkpoint.description.architecture.names.head}.weight"
    tied_head = None
    if checkpoint.description.architecture.tied_head and head_name in checkpoint.tensors:
        tied_head = TensorStack([head_name], checkpoint.tensors)
        group_blocks[0] |= _blocks_of(tied_head.stored)
    units = [
        _make_unit(group, sorted(group_blocks[index]), tied_head if index == 0 else None, device)
        for index, group in enumerate(groups)
    ]

    all_blocks = {
        (file.name, index) for file in checkpoint.shards for index in range(count_blocks(file.size))
    }
    unused_blocks = sorted(all_blocks.difference(*(unit.blocks for unit in units)))
    blocks_per_unit = count_blocks(UNIT_BYTES)
    for start in range(0, len(unused_blocks), blocks_per_unit):
        units.append(LoadUnit(unused_blocks[start : start + blocks_per_unit], [], None))
    return units


def _stored_parts(parameter: Parameter, checkpoint: Checkpoint) -> Iterator[StoredPart]:
    """Yield those parts of a parameter that the checkpoint holds."""
    stored = checkpoint.tensors
    module_formats = checkpoint.description.module_formats
    for part_index, (part, rows) in enumerate(parameter.part_rows()):
        modules = parameter.modules_of(part)
        groups: dict[tuple[tuple[str, ...], str], list[int]] = defaultdict(list)
        for expert, module in enumerate(modules):
            suffixes = _suffixes(parameter, module_formats.get(module))
            if f"{module}.{suffixes[0]}" in stored:
                groups[suffixes, stored[f"{module}.{suffixes[-1]}"].dtype].append(expert)
        for (suffixes, _), experts in groups.items():
            stacks = [
                TensorStack([f"{modules[expert]}.{suffix}" for expert in experts], stored)
                for suffix in suffixes
            ]
            module_format = module_formats.get(modules[experts[0]])
            expert_index = index_experts(experts, parameter.experts)
            yield StoredPart(part_index, rows, expert_index, module_format, stacks)


def _suffixes(parameter: Parameter, module_format: Quantization | None) -> tuple[str, ...]:
    """Name the tensors of one module that a parameter is made from."""
    if module_format and parameter.quantizable:
        return module_format.suffixes
    if parameter.suffix == INPUT_SCALE and isinstance(module_format, Nvfp4):
        return (module_format.tensor_names.input_scale,)
    return (parameter.suffix,)


def _make_unit(
    group: list[StoredParameter], blocks: list[FileBlock], tied_head: TensorStack | None, device: torch.device
) -> LoadUnit:
    """Locate each stack of a group of parameters among the blocks that the group needs."""
    stacks = [stack for _, parts in group for part in parts for stack in part.stacks]
    if tied_head:
        stacks.append(tied_head)
    block_offsets = {block: index * HASH_BLOCK for index, block in enumerate(blocks)}
    for stack in stacks:
        stack.locate(block_offsets, device)
    return LoadUnit(blocks, group, tied_head)


def _blocks_of(tensors: Iterable[StoredTensor]) -> set[FileBlock]:
    return {
        (tensor.shard, index)
        for tensor in tensors
        for index in range(tensor.start // HASH_BLOCK, (tensor.end - 1) // HASH_BLOCK + 1)
    }
