"""Compares the tensors that a checkpoint stores with those its configuration calls for."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from nibbleflow.checkpoint.description import Description
from nibbleflow.errors import Fault
from nibbleflow.files.shards import StoredTensor
from nibbleflow.formats.quantization import FLOATS, Awq, TensorSpec
from nibbleflow.models.parameters import HEAD, parameters

UNUSED_SCALES = r".*\.([kv]_scale|input_scale|input_global_scale)"  # unless activations are emulated
SCALARS = {(), (1,)}
CODES = {"weight": "U8", "weight_packed": "U8", "qweight": "I32"}


def expected_tensors(description: Description) -> Iterator[tuple[str, TensorSpec]]:
    packed = description.packed_modules
    quantization = description.quantization
    for parameter in parameters(description.architecture):
        for module, shape in parameter.modules():
            if quantization and parameter.quantizable and module in packed:
                yield from (
                    (f"{module}.{end}", need) for end, need in quantization.tensor_specs(*shape).items()
                )
            else:
                yield (
                    f"{module}.{parameter.suffix}",
                    TensorSpec(FLOATS, shape[::-1] if parameter.transposed else shape),
                )


def as_stored(description: Description, stored: Mapping[str, StoredTensor]) -> Description:
    """AWQ's writers often leave a module in 16 bits without saying so, and its tensors' names tell."""
    if not isinstance(quantization := description.quantization, Awq):
        return description
    plain = (
        m for m in description.packed_modules if f"{m}.weight" in stored and f"{m}.qweight" not in stored
    )
    excludes = (*quantization.excludes, *sorted(plain))
    return replace(description, quantization=replace(quantization, excludes=excludes))


def inventory_faults(
    description: Description, stored: Mapping[str, StoredTensor], partial: bool = False
) -> list[Fault]:
    """Every stored tensor is needed or ignored by rule, and, unless `partial`, every needed one is there."""
    model = description.architecture
    needed = dict(expected_tensors(description))
    ignored = re.compile(f"{UNUSED_SCALES}|{model.names.ignored}")
    gaps = []
    if partial:
        gaps = _partial_gaps(description, [n for n in stored if n in needed and not ignored.fullmatch(n)])
    if model.tied_head and f"{HEAD}.weight" in stored:
        needed[f"{HEAD}.weight"] = TensorSpec(FLOATS, (model.vocab_size, model.hidden_size))
    faults = list(_shape_errors(description))
    for name, need in needed.items():
        if (tensor := stored.get(name)) is None:
            faults += [] if partial else [Fault(name, "missing")]
        elif tensor.dtype not in need.dtypes:
            problem = _contradiction(description, needed, name, tensor.dtype)
            faults.append(Fault(name, problem or f"type {tensor.dtype}, expected {' or '.join(need.dtypes)}"))
        elif tensor.shape != need.shape and {tensor.shape, need.shape} != SCALARS:
            faults.append(Fault(name, f"shape {list(tensor.shape)}, expected {list(need.shape)}"))
    stranger = f"not a tensor of {description.format} {model.name}"
    for name in sorted(name for name in stored.keys() - needed.keys() if not ignored.fullmatch(name)):
        faults.append(Fault(name, _contradiction(description, needed, name, stored[name].dtype) or stranger))
    return faults + gaps


def _shape_errors(description: Description) -> Iterator[Fault]:
    if not (quantization := description.quantization):
        return
    for entry in parameters(description.architecture):
        for part, rows in entry.parts if entry.quantizable else ():
            if problem := quantization.shape_error(rows, entry.columns or 0):
                packed = (module for module in entry.modules_of(part) if module in description.packed_modules)
                yield from (
                    Fault(module, f"declared {description.format}, but {problem}") for module in packed
                )


def _partial_gaps(description: Description, used: list[str]) -> list[Fault]:
    if not used:
        return [Fault("the partial update", "none of its tensors is one of the model's weights")]
    # New codes under old scales would be garbage that no later check could notice.
    given = set(used)
    suffixes = description.quantization.suffixes if description.quantization else ()
    modules = sorted(description.packed_modules.intersection(name.rpartition(".")[0] for name in used))
    return [
        Fault(f"{module}.{suffix}", "missing; a quantized module is replaced whole")
        for module in modules
        if any(f"{module}.{suffix}" in given for suffix in suffixes)  # it may bring only a bias
        for suffix in suffixes
        if f"{module}.{suffix}" not in given
    ]


def _contradiction(
    description: Description, needed: Mapping[str, TensorSpec], name: str, dtype: str
) -> str | None:
    module, _, suffix = name.rpartition(".")
    if module in description.packed_modules:
        if suffix == "weight" and dtype in FLOATS:
            declared = f"declares {description.format} and does not exclude it"
            return f"stored as {dtype}, but the configuration {declared}"
    elif CODES.get(suffix) == dtype and f"{module}.weight" in needed:
        cause = "excludes it from quantization" if description.quantization else "declares no quantization"
        return f"stored packed, but the configuration {cause}"
    return None
