"""Compares the tensors that a checkpoint stores with those its configuration calls for."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product

from nibbleflow.checkpoint.description import ModelDescription
from nibbleflow.errors import Fault
from nibbleflow.files.shards import StoredTensor
from nibbleflow.formats.quantization import FLOATS, Awq, TensorSpec

UNUSED_SCALES = r".*\.([kv]_scale|input_scale|input_global_scale)"  # unless activations are emulated
SCALAR_SHAPES = {(), (1,)}  # either stands for the other
PACKED_DTYPES = {"weight": "U8", "weight_packed": "U8", "qweight": "I32"}


def expected_tensors(description: ModelDescription) -> Iterator[tuple[str, TensorSpec]]:
    """Yield the name and spec of every tensor that the configuration calls for, in forward order."""
    module_formats = description.module_formats
    for parameter in description.architecture.parameters():
        for module, shape in parameter.modules():
            if parameter.quantizable and module in module_formats:
                for suffix, spec in module_formats[module].tensor_specs(*shape).items():
                    yield f"{module}.{suffix}", spec
            else:
                yield f"{module}.{parameter.suffix}", TensorSpec(FLOATS, parameter.stored_shape(shape))


def exclude_unpacked_modules(
    description: ModelDescription, stored: Mapping[str, StoredTensor]
) -> ModelDescription:
    """Exclude the modules that an AWQ checkpoint stores in 16 bits. Its writers often do not list them."""
    quantization = description.quantization
    if not isinstance(quantization, Awq):
        return description
    unpacked = sorted(
        module
        for module in description.packed_modules
        if f"{module}.weight" in stored and f"{module}.qweight" not in stored
    )
    excludes = quantization.excludes + tuple(unpacked)
    return replace(description, quantization=replace(quantization, excludes=excludes))


def inventory_faults(
    description: ModelDescription, stored: Mapping[str, StoredTensor], partial: bool = False
) -> list[Fault]:
    """List the tensors that are unexpected, of the wrong dtype or shape, or, unless `partial`, missing."""
    model = description.architecture
    expected = dict(expected_tensors(description))
    ignored = re.compile(f"{UNUSED_SCALES}|{model.names.unused}")
    update_faults = []
    if partial:
        used = [name for name in stored if name in expected and not ignored.fullmatch(name)]
        update_faults = _partial_update_faults(description, used)
    if model.tied_head and f"{model.names.head}.weight" in stored:
        expected[f"{model.names.head}.weight"] = TensorSpec(FLOATS, (model.vocab_size, model.hidden_size))
    faults = list(_shape_errors(description))
    for name, spec in expected.items():
        tensor = stored.get(name)
        if tensor is None:
            if not partial:
                faults.append(Fault(name, "missing"))
        elif tensor.dtype not in spec.dtypes:
            problem = _format_mismatch(description, expected, name, tensor.dtype)
            faults.append(Fault(name, problem or f"type {tensor.dtype}, expected {' or '.join(spec.dtypes)}"))
        elif tensor.shape != spec.shape and {tensor.shape, spec.shape} != SCALAR_SHAPES:
            faults.append(Fault(name, f"shape {list(tensor.shape)}, expected {list(spec.shape)}"))
    unexpected = f"not a tensor of {description.format} {model.name}"
    for name in sorted(name for name in stored.keys() - expected.keys() if not ignored.fullmatch(name)):
        problem = _format_mismatch(description, expected, name, stored[name].dtype)
        faults.append(Fault(name, problem or unexpected))
    return faults + update_faults


def _shape_errors(description: ModelDescription) -> Iterator[Fault]:
    """Yield a fault for each quantized module whose shape the format cannot hold."""
    if not description.quantization:
        return
    module_formats = description.module_formats
    for parameter in description.architecture.parameters():
        if not parameter.quantizable:
            continue
        for (part, rows), module_format in product(parameter.parts, description.quantization.module_formats):
            problem = module_format.shape_error(rows, parameter.columns or 0)
            if not problem:
                continue
            for module in parameter.modules_of(part):
                if module_formats.get(module) == module_format:
                    yield Fault(module, f"declared {module_format.algorithm}, but {problem}")


def _partial_update_faults(description: ModelDescription, used: list[str]) -> list[Fault]:
    """Check that a partial update has a weight, and replaces each quantized module whole."""
    if not used:
        return [Fault("the partial update", "none of its tensors is one of the model's weights")]
    # New codes under old scales would be garbage that no later check could notice.
    given = set(used)
    module_formats = description.module_formats
    modules = sorted(module_formats.keys() & {name.rpartition(".")[0] for name in used})
    faults = []
    for module in modules:
        suffixes = module_formats[module].suffixes
        missing = [f"{module}.{suffix}" for suffix in suffixes if f"{module}.{suffix}" not in given]
        if len(missing) < len(suffixes):  # otherwise the update brings only its bias
            faults += [Fault(name, "missing; a quantized module is replaced whole") for name in missing]
    return faults


def _format_mismatch(
    description: ModelDescription, expected: Mapping[str, TensorSpec], name: str, dtype: str
) -> str | None:
    """Explain a tensor that is stored packed but declared 16-bit, or the reverse."""
    module, _, suffix = name.rpartition(".")
    if module in description.packed_modules:
        if suffix == "weight" and dtype in FLOATS:
            declared = f"declares {description.format} and does not exclude it"
            return f"stored as {dtype}, but the configuration {declared}"
    elif PACKED_DTYPES.get(suffix) == dtype and f"{module}.weight" in expected:
        cause = "excludes it from quantization" if description.quantization else "declares no quantization"
        return f"stored packed, but the configuration {cause}"
    return None
