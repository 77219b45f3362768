"""Opens a model folder, refusing it unless its structure is whole. No weight is read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from nibbleflow.checkpoint.description import (
    CONFIG,
    GENERATION_CONFIG,
    QUANT_CONFIG,
    TOKENIZER,
    Description,
    Overrides,
    describe,
)
from nibbleflow.checkpoint.inventory import as_stored, inventory_faults
from nibbleflow.checkpoint.stacked import unstack
from nibbleflow.errors import CheckpointError, Fault
from nibbleflow.files.shards import (
    INDEX,
    Shard,
    StoredTensor,
    parse_header,
    parse_index,
    read_index,
    read_shard,
    shard_names,
    weight_files,
)
from nibbleflow.files.small import why_unreadable
from nibbleflow.formats.quantization import Awq, Quantization
from nibbleflow.models.parameters import HEAD


@dataclass(frozen=True)
class WeightFiles:
    folder: Path
    shards: tuple[Shard, ...]
    tensors: Mapping[str, StoredTensor]

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    def changed(self, shard: str) -> CheckpointError:
        fault = Fault(shard, "changed while it was being read")
        return CheckpointError(self.folder, [fault], "Finish writing it before you use it.")


@dataclass(frozen=True)
class Checkpoint(WeightFiles):
    """Weights that are known to be those of `description`."""

    description: Description
    partial: bool = False


def open_weights(folder: Path) -> WeightFiles:
    """Of any architecture."""
    shards, faults = _read_shards(folder, False)
    tensors, found = _merge_headers(shards)
    if faults + found:
        raise CheckpointError(folder, faults + found)
    return WeightFiles(folder, shards, tensors)


def open_checkpoint(folder: Path, overrides: Overrides = None) -> Checkpoint:
    return _open(folder, describe(folder, overrides), partial=False)


def open_partial(folder: Path, base: Description, overrides: Overrides = None) -> Checkpoint:
    """Some of the tensors of a model like `base`. The folder needs no configuration and no tokenizer."""
    configured = any((folder / name).exists() for name in (CONFIG, QUANT_CONFIG, GENERATION_CONFIG))
    description = describe(folder, overrides) if configured else base
    ours = base.quantization
    theirs = description.quantization
    # Only a whole checkpoint shows what is left in 16 bits.
    if isinstance(ours, Awq) and isinstance(theirs, Awq):
        description = replace(description, quantization=replace(theirs, excludes=ours.excludes))
    if not (folder / GENERATION_CONFIG).exists():  # it then has no say in where generation ends
        description = replace(description, stop_token_ids=())
    return _open(folder, description, partial=True)


def _read_shards(folder: Path, partial: bool) -> tuple[tuple[Shard, ...], list[Fault]]:
    shards = []
    faults = []
    present = [path.name for path in folder.iterdir()]
    # No inventory would notice a file of a partial update that was passed over.
    for name in sorted({*shard_names(folder, present), *(weight_files(present) if partial else ())}):
        try:
            shards.append(read_shard(folder / name))
        except ValueError as error:
            faults.append(Fault(name, str(error)))
    return tuple(shards), faults


def _open(folder: Path, description: Description, partial: bool) -> Checkpoint:
    shards, faults = _read_shards(folder, partial)
    quantization, tensors, found = _take_stock(description, shards, read_index(folder), not faults, partial)
    faults += found
    if not partial and (problem := why_unreadable(folder / TOKENIZER)):
        faults.append(Fault(TOKENIZER, problem))
    if faults:
        raise CheckpointError(folder, faults)
    return Checkpoint(folder, shards, tensors, replace(description, quantization=quantization), partial)


def _merge_headers(shards: tuple[Shard, ...]) -> tuple[dict[str, StoredTensor], list[Fault]]:
    tensors: dict[str, StoredTensor] = {}
    faults = []
    for shard in shards:
        try:
            held = parse_header(shard)
        except ValueError as error:
            faults.append(Fault(shard.name, str(error)))
            continue
        repeated = sorted(held.keys() & tensors.keys())
        faults += [Fault(name, f"stored in both {tensors[name].shard} and {shard.name}") for name in repeated]
        tensors |= held
    return tensors, faults


@lru_cache(maxsize=3)
def _take_stock(
    description: Description, shards: tuple[Shard, ...], index: bytes | None, all_read: bool, partial: bool
) -> tuple[Quantization | None, dict[str, StoredTensor], list[Fault]]:
    """Cached on the headers' bytes, so that a trainer's next checkpoint costs no work per tensor."""
    tensors, faults = _merge_headers(shards)
    if faults or not all_read:  # a bad shard's tensors would only bury the cause
        return description.quantization, tensors, faults
    for name, shard_name in parse_index(index).shard_of.items() if index else ():
        if name in tensors and tensors[name].shard != shard_name:
            faults.append(Fault(name, f"{INDEX} puts it in {shard_name}, but {tensors[name].shard} holds it"))
        elif partial and name not in tensors:
            faults.append(Fault(name, f"{INDEX} puts it in {shard_name}, which lacks it"))
    tensors = unstack(tensors) if description.architecture.experts else tensors
    if prefix := description.architecture.names.optional_prefix:
        bare = {
            name for name in tensors if not name.startswith((prefix, HEAD)) and prefix + name not in tensors
        }
        tensors = {prefix + name if name in bare else name: tensor for name, tensor in tensors.items()}
    description = description if partial else as_stored(description, tensors)
    return description.quantization, tensors, inventory_faults(description, tensors, partial) + faults
