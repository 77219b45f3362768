"""Quantizes a model folder into another."""

import logging
from pathlib import Path

import torch
from safetensors import safe_open

from nibbleflow.checkpoint.atomic import new_folder, require_vacant
from nibbleflow.checkpoint.description import describe
from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.checkpoint.formats import BLOCK
from nibbleflow.checkpoint.manifest import Manifest, Provenance
from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.checkpoint.verify import verify
from nibbleflow.engine.options import Device
from nibbleflow.errors import CheckpointError, NibbleflowError, UnsupportedError
from nibbleflow.quantize.calibration import Calibration
from nibbleflow.quantize.export import finish_export, library_versions, too_narrow
from nibbleflow.quantize.modelopt_recipe import run_modelopt
from nibbleflow.quantize.recipes import modelopt_config_name

log = logging.getLogger(__name__)


def quantize(
    snapshot: Snapshot, out: Path, recipe: str, calibration: Calibration, device: Device
) -> Manifest:
    """`out` appears only if the result passes `verify`."""
    config_name = modelopt_config_name(recipe)
    require_vacant(out)
    source = open_source(snapshot)
    if device == "cuda" and not torch.cuda.is_available():
        raise UnsupportedError("PyTorch sees no CUDA device. Use --device cpu.")
    where = "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"
    sequences = calibration.tokenize(
        load_tokenizer(source.folder), source.description.architecture.context_length
    )
    provenance = Provenance(
        source=snapshot.model,
        source_commit=snapshot.commit,
        recipe=recipe,
        calibration=calibration.provenance(sequences),
        libraries=library_versions("transformers", "nvidia-modelopt"),
        notes=[
            f"{part.format('*')} stays in 16 bits: its width {entry.columns} is not a multiple of {BLOCK}"
            for entry in too_narrow(source)
            for part, _ in entry.parts
        ],
    )
    log.info("Quantizing with %s on the %s, %d calibration tokens", recipe, where, sum(map(len, sequences)))
    with new_folder(out, source.size // 2) as draft:
        algorithm = run_modelopt(source, config_name, sequences, where, draft)
        try:
            return finish_export(draft, source, algorithm, _packed_modules(draft), provenance)
        except CheckpointError as error:
            raise CheckpointError(f"The output of {recipe}", error.faults, "Nothing was written.") from None


def open_source(snapshot: Snapshot) -> Checkpoint:
    if (description := describe(snapshot.path)).quantization:
        raise NibbleflowError(
            f"{snapshot.model} is already quantized ({description.format}). Give its 16-bit source."
        )
    return verify(snapshot.path)


def _packed_modules(folder: Path) -> set[str]:
    """Read from the shards, because ModelOpt's own list of excluded modules leaves out experts."""
    names = (name for path in folder.glob("*.safetensors") for name in safe_open(path, "pt").keys())  # noqa: SIM118
    return {name.removesuffix(".weight_scale") for name in names if name.endswith(".weight_scale")}
