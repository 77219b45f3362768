"""What can be checked of ModelOpt's work when nibbleflow does not know the architecture or the format."""

from pathlib import Path

from nibbleflow.checkpoint.folder import WeightFiles, open_weights
from nibbleflow.checkpoint.manifest import Manifest, Provenance, build_manifest
from nibbleflow.checkpoint.verify import unusable_values
from nibbleflow.errors import CheckpointError, Fault
from nibbleflow.quantize.export import copy_companions, write_manifest

CHECKED_TYPES = ("BF16", "F16", "F32")


def open_foreign(folder: Path) -> WeightFiles:
    """Whole shards and finite values. Whether they are the right tensors is for transformers to say."""
    weights = open_weights(folder)
    names = [
        name
        for name, tensor in weights.tensors.items()
        if tensor.dtype in CHECKED_TYPES or (tensor.dtype == "F8_E4M3" and name.endswith(".weight_scale"))
    ]
    if faults := unusable_values(weights, names):
        raise CheckpointError(folder, faults)
    return weights


def scaled_modules(weights: WeightFiles) -> list[str]:
    return [name.removesuffix(".weight_scale") for name in weights.tensors if name.endswith(".weight_scale")]


def finish_foreign(folder: Path, source: Path, algorithm: str, provenance: Provenance) -> Manifest:
    """ModelOpt's own configuration files stay, because nibbleflow could not write them."""
    weights = open_foreign(folder)
    modules = scaled_modules(weights)
    unscaled = [name for module in modules if (name := f"{module}.input_scale") not in weights.tensors]
    if not modules or (unscaled and algorithm.startswith("NVFP4")):
        faults = [Fault(name, "missing") for name in unscaled] or [Fault("weight_scale", "no tensor has one")]
        raise CheckpointError(folder, faults)
    copy_companions(source, folder)
    return write_manifest(folder, build_manifest(weights, provenance))
