"""Checks ModelOpt's output where nibbleflow does not support its format."""

from pathlib import Path

from nibbleflow.checkpoint.folder import WeightFiles, open_weights
from nibbleflow.checkpoint.manifest import Manifest, Provenance, build_manifest
from nibbleflow.checkpoint.verify import unusable_values
from nibbleflow.errors import CheckpointError, Fault
from nibbleflow.quantize.export import copy_companions, write_manifest

CHECKED_DTYPES = ("BF16", "F16", "F32")


def _open_unsupported(folder: Path) -> WeightFiles:
    """Open a folder, checking only that its shards are whole and its values finite."""
    weights = open_weights(folder)
    names = [
        name
        for name, tensor in weights.tensors.items()
        if tensor.dtype in CHECKED_DTYPES or (tensor.dtype == "F8_E4M3" and name.endswith(".weight_scale"))
    ]
    if faults := unusable_values(weights, names):
        raise CheckpointError(folder, faults)
    return weights


def _scaled_modules(weights: WeightFiles) -> list[str]:
    """List the modules that have a `weight_scale`, which are the quantized ones."""
    return [name.removesuffix(".weight_scale") for name in weights.tensors if name.endswith(".weight_scale")]


def finish_unsupported_export(folder: Path, source: Path, algorithm: str, provenance: Provenance) -> Manifest:
    """Check ModelOpt's output, and add the companion files and the manifest.

    ModelOpt's own configuration files stay, because nibbleflow could not write them.
    """
    weights = _open_unsupported(folder)
    modules = _scaled_modules(weights)
    if not modules:
        raise CheckpointError(folder, [Fault("weight_scale", "no tensor has one")])
    if algorithm.startswith("NVFP4"):
        input_scales = [f"{module}.input_scale" for module in modules]
        if faults := [Fault(name, "missing") for name in input_scales if name not in weights.tensors]:
            raise CheckpointError(folder, faults)
    copy_companions(source, folder)
    return write_manifest(folder, build_manifest(weights, provenance))
