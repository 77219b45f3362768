"""Compares the tensors that a checkpoint stores with those its configuration calls for."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from nibbleflow.checkpoint.description import Description
from nibbleflow.checkpoint.formats import BLOCK, PACKED_SUFFIXES
from nibbleflow.checkpoint.parameters import HEAD, parameters
from nibbleflow.checkpoint.shards import StoredTensor
from nibbleflow.errors import Fault

FLOATS = ("BF16", "F16", "F32")
# Stored by some writers and of no use at 16-bit activations with a 16-bit KV cache.
IGNORED = re.compile(r".*\.(rotary_emb\.inv_freq|[kv]_scale|input_scale)")


class Need(NamedTuple):
    dtypes: tuple[str, ...]
    shape: tuple[int, ...]


def needed_tensors(description: Description) -> Iterator[tuple[str, Need]]:
    packed, scalar = description.packed_modules, Need(("F32",), ())
    for parameter in parameters(description.architecture):
        for module, shape in parameter.modules():
            if not (parameter.quantizable and module in packed):
                yield f"{module}.{parameter.suffix}", Need(FLOATS, shape)
                continue
            rows, columns = shape
            yield f"{module}.weight", Need(("U8",), (rows, columns // 2))
            yield f"{module}.weight_scale", Need(("F8_E4M3",), (rows, columns // BLOCK))
            yield f"{module}.weight_scale_2", scalar
            if description.quantization and description.quantization.has_input_scales:
                yield f"{module}.input_scale", scalar


def inventory_faults(
    description: Description, stored: Mapping[str, StoredTensor], partial: bool = False
) -> list[Fault]:
    """Every stored tensor is needed or ignored by rule, and, unless `partial`, every needed one is there."""
    model, needed = description.architecture, dict(needed_tensors(description))
    gaps = _partial_gaps(description, needed, stored) if partial else []
    if model.tied_head and f"{HEAD}.weight" in stored:
        needed[f"{HEAD}.weight"] = Need(FLOATS, (model.vocab_size, model.hidden_size))
    faults = [
        Fault(module, f"declared NVFP4, but its width {entry.columns} is not a multiple of {BLOCK}")
        for entry in parameters(model)
        if entry.quantizable and entry.columns and entry.columns % BLOCK
        for module, _ in entry.modules()
        if module in description.packed_modules
    ]
    for name, need in needed.items():
        if (tensor := stored.get(name)) is None:
            faults += [] if partial else [Fault(name, "missing")]
        elif tensor.dtype not in need.dtypes:
            faults.append(Fault(name, _wrong_type(description, tensor.dtype, need)))
        elif tensor.shape != need.shape and (tensor.shape, need.shape) != ((1,), ()):
            faults.append(Fault(name, f"shape {list(tensor.shape)}, expected {list(need.shape)}"))
    extra = sorted(name for name in stored.keys() - needed.keys() if not IGNORED.fullmatch(name))
    faults += [Fault(name, f"not a tensor of {description.format} {model.name}") for name in extra]
    return faults + gaps


def _partial_gaps(
    description: Description, needed: Mapping[str, Need], stored: Mapping[str, StoredTensor]
) -> list[Fault]:
    used = [name for name in stored if name in needed and not IGNORED.fullmatch(name)]
    if not used:
        return [Fault("the partial update", "none of its tensors is one of the model's weights")]
    # New codes under old scales would be garbage that no later check could notice.
    modules = sorted(description.packed_modules.intersection(name.rpartition(".")[0] for name in used))
    return [
        Fault(f"{module}.{suffix}", "missing; a quantized module is replaced whole")
        for module in modules
        if any(f"{module}.{suffix}" in stored for suffix in PACKED_SUFFIXES)  # it may bring only a bias
        for suffix in PACKED_SUFFIXES
        if f"{module}.{suffix}" not in stored
    ]


def _wrong_type(description: Description, dtype: str, need: Need) -> str:
    if dtype == "U8" and need.dtypes == FLOATS:
        cause = "excludes it from quantization" if description.quantization else "declares no quantization"
        return f"stored packed, but the configuration {cause}"
    if dtype in FLOATS and need.dtypes == ("U8",):
        return f"stored as {dtype}, but the configuration declares NVFP4 and does not exclude it"
    return f"type {dtype}, expected {' or '.join(need.dtypes)}"
