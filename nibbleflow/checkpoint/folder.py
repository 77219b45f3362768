"""Opens a model folder, refusing it unless its structure is whole. No weight is read."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import compress
from pathlib import Path

from nibbleflow.checkpoint.contents import list_folder
from nibbleflow.checkpoint.description import (
    CONFIG,
    GENERATION_CONFIG,
    QUANT_CONFIG,
    ModelDescription,
    ModelSummary,
    Overrides,
    describe,
)
from nibbleflow.checkpoint.inventory import exclude_unpacked_modules, expected_tensors, inventory_faults
from nibbleflow.checkpoint.stacked import unstack
from nibbleflow.checkpoint.tokenizer import vocabulary_faults
from nibbleflow.errors import CheckpointError, Fault, NotBuiltInError
from nibbleflow.files.shards import (
    INDEX,
    Index,
    Shard,
    StoredTensor,
    parse_header,
    parse_index,
    read_shard,
)
from nibbleflow.files.small import read_json
from nibbleflow.files.weight_files import select_partial_weights, select_weights
from nibbleflow.formats.quantization import FLOATS, FP8, Awq, Quantization
from nibbleflow.models.architecture import ModuleNames
from nibbleflow.models.parameters import HEAD

NAMED_WEIGHTS = "transformers_weights"
# Left by DistributedDataParallel and torch.compile.
WRAPPER_PREFIXES = re.compile(r"^(module\.)+|\b_orig_mod\.")


@dataclass(frozen=True)
class WeightFiles:
    """A folder's shards and the tensors in them, whatever the architecture."""

    folder: Path
    shards: tuple[Shard, ...]
    tensors: Mapping[str, StoredTensor]

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    def changed_error(self, shard: str) -> CheckpointError:
        """Return the error to raise for a shard that changed while it was being read."""
        fault = Fault(shard, "changed while it was being read")
        return CheckpointError(self.folder, [fault], "Finish writing it before you use it.")


@dataclass(frozen=True)
class Checkpoint(WeightFiles):
    """Weights that are known to be those of `description`."""

    description: ModelDescription
    partial: bool = False
    adapter: Path | None = None  # the folder of a LoRA adapter that is still to be merged into them

    @property
    def summary(self) -> ModelSummary:
        return self.description.summary

    def numeric_tensors(self) -> list[str]:
        """List the tensors that must be finite. Every 4-bit code is a number, so none of those is listed."""
        names = [name for name, _ in expected_tensors(self.description)]
        return [name for name in names if self.tensors[name].dtype not in ("U8", "I32")]

    def tied_copies(self) -> list[tuple[str, str]]:
        """Pair a head that is tied, but stored too, with the embedding that it must equal."""
        model = self.description.architecture
        head = f"{model.names.head}.weight"
        return [(head, f"{model.names.embedding}.weight")] if model.tied_head and head in self.tensors else []


def open_weights(folder: Path) -> WeightFiles:
    """List a folder's tensors without reading its architecture."""
    shards, index, faults = _read_shards(folder, partial=False)
    tensors, header_faults = _merge_headers(shards)
    faults += header_faults
    if not faults and index:
        faults = _index_faults(parse_index(index), tensors, partial=False)
    if faults:
        raise CheckpointError(folder, faults)
    return WeightFiles(folder, shards, tensors)


def open_checkpoint(folder: Path, overrides: Overrides = None, needs_tokenizer: bool = True) -> Checkpoint:
    """Open a whole checkpoint, checking its tensors' names, dtypes and shapes against its configuration."""
    return _open(folder, describe(folder, overrides), partial=False, needs_tokenizer=needs_tokenizer)


def open_partial(folder: Path, base: ModelDescription, overrides: Overrides = None) -> Checkpoint:
    """Open some of the tensors of a model like `base`. The folder needs no configuration or tokenizer."""
    has_config = any((folder / name).exists() for name in (CONFIG, QUANT_CONFIG, GENERATION_CONFIG))
    description = describe(folder, overrides) if has_config else base
    # Only a whole checkpoint shows what is left in 16 bits.
    if isinstance(base.quantization, Awq) and isinstance(description.quantization, Awq):
        quantization = replace(description.quantization, excludes=base.quantization.excludes)
        description = replace(description, quantization=quantization)
    description = replace(description, has_packed_head=base.has_packed_head)
    if not (folder / GENERATION_CONFIG).exists():  # it then has no say in where generation ends
        description = replace(description, stop_token_ids=())
    return _open(folder, description, partial=True, needs_tokenizer=False)


def _read_shards(folder: Path, partial: bool) -> tuple[tuple[Shard, ...], bytes | None, list[Fault]]:
    """Read the header of each shard and the index, and list the faults of the shards that cannot be read."""
    shards = []
    faults = []
    present = [path.name for path in folder.iterdir()]
    selection = (select_partial_weights if partial else select_weights)(folder, present)
    names = selection.shards
    # transformers would load the file that this names, and SGLang and vLLM would not.
    named = (read_json(folder, CONFIG) or {}).get(NAMED_WEIGHTS)
    if named and not partial and [named] != ([INDEX] if selection.index else selection.shards):
        problem = f"{NAMED_WEIGHTS} names {named}, but engines load {min(names)}; keep only the one you mean"
        faults.append(Fault(CONFIG, problem))
    for name in names:
        try:
            shards.append(read_shard(folder / name))
        except ValueError as error:
            faults.append(Fault(name, str(error)))
    return tuple(shards), selection.index, faults


def _open(folder: Path, description: ModelDescription, partial: bool, needs_tokenizer: bool) -> Checkpoint:
    shards, index, faults = _read_shards(folder, partial)
    all_read = not faults
    stored, tensors, tensor_faults = _check_tensors(description, shards, index, all_read, partial)
    faults += tensor_faults
    if needs_tokenizer:
        faults += vocabulary_faults(list_folder(folder))
    if faults:
        raise CheckpointError(folder, faults)
    return Checkpoint(
        folder, shards, tensors, replace(stored, stop_token_ids=description.stop_token_ids), partial
    )


def _merge_headers(shards: tuple[Shard, ...]) -> tuple[dict[str, StoredTensor], list[Fault]]:
    """Collect all shards' tensors, and list damaged headers, tensors that are stored twice, and adapters."""
    tensors: dict[str, StoredTensor] = {}
    faults = []
    for shard in shards:
        try:
            shard_tensors = parse_header(shard)
        except ValueError as error:
            faults.append(Fault(shard.name, str(error)))
            continue
        duplicates = sorted(shard_tensors.keys() & tensors.keys())
        faults += [
            Fault(name, f"stored in both {tensors[name].shard} and {shard.name}") for name in duplicates
        ]
        tensors |= shard_tensors
    if wrapped := next((name for name in tensors if ".base_layer." in name), None):
        faults.append(Fault(wrapped, "saved with a PEFT adapter around it; call merge_and_unload() first"))
    return tensors, faults


@lru_cache(maxsize=3)
def _check_tensors(
    description: ModelDescription,
    shards: tuple[Shard, ...],
    index: bytes | None,
    all_read: bool,
    partial: bool,
) -> tuple[ModelDescription, dict[str, StoredTensor], list[Fault]]:
    """Return the model as it is stored, the tensors under their usual names, and their faults.

    It is cached on the headers' bytes, so that a trainer's next checkpoint costs no work per tensor.
    """
    tensors, faults = _merge_headers(shards)
    if faults or not all_read:  # a bad shard's tensors would only bury the cause
        return description, tensors, faults
    if index:
        faults = _index_faults(parse_index(index), tensors, partial)
    model = description.architecture
    tensors = _renamed(tensors, lambda name: WRAPPER_PREFIXES.sub("", name))
    if model.moe_layers:
        tensors = unstack(tensors)
    _refuse_if_not_built_in(description, tensors)
    tensors = _renamed(tensors, model.names.as_stored)
    if prefix := model.names.optional_prefix:
        tensors = _restore_prefix(tensors, prefix)
    if model.tied_head and not partial:
        tensors = _restore_embedding(tensors, model.names)
    if not partial:
        has_packed_head = _packed_format(description, model.names.head, tensors) is not None
        description = exclude_unpacked_modules(replace(description, has_packed_head=has_packed_head), tensors)
    return description, tensors, inventory_faults(description, tensors, partial) + faults


def _packed_format(
    description: ModelDescription, module: str, tensors: dict[str, StoredTensor]
) -> Quantization | None:
    """Return a module's declared format, if its scales are among the tensors."""
    declaration = description.quantization
    found = (
        declaration.format_under(description.architecture.names.spellings(module)) if declaration else None
    )
    return found if found and any(f"{module}.{suffix}" in tensors for suffix in found.suffixes[1:]) else None


def _refuse_if_not_built_in(description: ModelDescription, tensors: dict[str, StoredTensor]) -> None:
    """Raise NotBuiltInError for a sound checkpoint that only its tensors show to be beyond that engine."""
    model = description.architecture
    if description.quantization is None:
        return
    kinds = {each.parts[0][0]: "router" for each in model.parameters() if each.name.endswith("router")}
    if model.tied_head:
        kinds[model.names.head] = "head that is tied to the embedding"
    for module, kind in kinds.items():
        if module_format := _packed_format(description, module, tensors):
            size = "An 8-bit" if module_format.kind == FP8 else "A 4-bit"
            raise NotBuiltInError(f"{size} {kind} is not supported by the built-in engine.")
    # The configuration's patterns would no longer match the modules that they mean.
    renames_only = replace(model.names, moves=())
    is_packed = (tensor.dtype not in FLOATS for tensor in tensors.values())
    for name in compress(tensors, is_packed):
        if (usual_name := renames_only.as_stored(name)) != name:
            raise NotBuiltInError(f"The built-in engine needs {name} as {usual_name}.")


def _index_faults(index: Index, tensors: dict[str, StoredTensor], partial: bool) -> list[Fault]:
    """List the tensors that are not where the index says. The inventory finds a whole checkpoint's gaps."""
    faults = []
    for name, shard_name in index.shard_of.items():
        if name in tensors and tensors[name].shard != shard_name:
            faults.append(Fault(name, f"{INDEX} puts it in {shard_name}, but {tensors[name].shard} holds it"))
        elif partial and name not in tensors:
            faults.append(Fault(name, f"{INDEX} puts it in {shard_name}, which lacks it"))
    return faults


def _renamed(tensors: dict[str, StoredTensor], usual: Callable[[str], str]) -> dict[str, StoredTensor]:
    """Give tensors their usual names. One whose usual name is taken keeps its own, and so is a fault."""
    renamed: dict[str, StoredTensor] = {}
    for name, tensor in tensors.items():
        usual_name = usual(name)
        renamed[name if usual_name in tensors or usual_name in renamed else usual_name] = tensor
    return renamed


def _restore_embedding(tensors: dict[str, StoredTensor], names: ModuleNames) -> dict[str, StoredTensor]:
    """Of a tied head and embedding, safetensors' `save_model` keeps only the head."""
    head = f"{names.head}.weight"
    embedding = f"{names.embedding}.weight"
    if embedding in tensors:
        return tensors
    return {embedding if name == head else name: tensor for name, tensor in tensors.items()}


def _restore_prefix(tensors: dict[str, StoredTensor], prefix: str) -> dict[str, StoredTensor]:
    """Add the prefix that the names lack if the model was saved without its head."""
    renamed = {}
    for name, tensor in tensors.items():
        lacks_prefix = not name.startswith((prefix, HEAD)) and prefix + name not in tensors
        renamed[prefix + name if lacks_prefix else name] = tensor
    return renamed
