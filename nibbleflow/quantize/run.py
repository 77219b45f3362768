"""Quantizes a model folder into another."""

import logging
from pathlib import Path

import torch
from safetensors import safe_open

from nibbleflow.checkpoint.atomic import new_folder, require_vacant
from nibbleflow.checkpoint.description import describe
from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.checkpoint.manifest import Manifest, Provenance
from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.checkpoint.verify import verify
from nibbleflow.engine.options import Device
from nibbleflow.errors import CheckpointError, NibbleflowError, UnsupportedError
from nibbleflow.quantize.calibration import Calibration
from nibbleflow.quantize.export import finish_export, library_versions
from nibbleflow.quantize.modelopt_recipe import run_modelopt
from nibbleflow.quantize.recipes import Recipe
from nibbleflow.quantize.selection import select
from nibbleflow.quantize.stream import StreamingRun

log = logging.getLogger(__name__)


def quantize(
    snapshot: Snapshot, out: Path, recipe: Recipe, calibration: Calibration, device: Device
) -> Manifest:
    """`out` appears only if the result passes `verify`."""
    require_vacant(out)
    if device == "cuda" and not torch.cuda.is_available():
        raise UnsupportedError("PyTorch sees no CUDA device. Use --device cpu.")
    where = "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"
    # The quick recipes check values as they read them, because a pass of its own would double their time.
    source = open_source(snapshot, check_layers=recipe.name not in ("max", "search"))
    model = source.description.architecture
    chosen, notes = select(model, recipe.exclude)
    needs_text = not (recipe.name == "max" and recipe.weight_only)
    sequences = (
        calibration.tokenize(load_tokenizer(source.folder), model.context_length) if needs_text else []
    )
    provenance = Provenance(
        source=snapshot.model,
        source_commit=snapshot.commit,
        recipe=recipe.name,
        calibration=calibration.provenance(sequences) if needs_text else None,
        libraries=library_versions(*(("transformers", "nvidia-modelopt") if recipe.modelopt_config else ())),
        notes=notes,
    )
    log.info(
        "Quantizing with %s on the %s, %d calibration tokens", recipe.name, where, sum(map(len, sequences))
    )
    if not recipe.modelopt_config:
        try:
            return StreamingRun(source, recipe, chosen, sequences, where).write(out, provenance)
        except torch.OutOfMemoryError:
            raise NibbleflowError(
                "One layer did not fit in the GPU's free memory. Use --device cpu."
            ) from None
        finally:
            torch.cuda.empty_cache()  # an engine needs the card next
    with new_folder(out, source.size // 2) as draft:
        algorithm = run_modelopt(source, recipe.modelopt_config, sequences, where, draft)
        try:
            return finish_export(draft, source, algorithm, _packed_modules(draft), provenance)
        except CheckpointError as error:
            raise CheckpointError(
                f"The output of {recipe.name}", error.faults, "Nothing was written."
            ) from None


def open_source(snapshot: Snapshot, check_layers: bool = True) -> Checkpoint:
    if (description := describe(snapshot.path)).quantization:
        raise NibbleflowError(
            f"{snapshot.model} is already quantized ({description.format}). Give its 16-bit source."
        )
    return verify(snapshot.path, check_layers)


def _packed_modules(folder: Path) -> set[str]:
    """Read from the shards, because ModelOpt's own list of excluded modules leaves out experts."""
    names = (name for path in folder.glob("*.safetensors") for name in safe_open(path, "pt").keys())  # noqa: SIM118
    return {name.removesuffix(".weight_scale") for name in names if name.endswith(".weight_scale")}
