"""Quantizes a model folder into another."""

import logging
from pathlib import Path

import torch

from nibbleflow.checkpoint.description import unsupported_reason
from nibbleflow.checkpoint.folder import Checkpoint, WeightFiles, open_weights
from nibbleflow.checkpoint.manifest import Manifest, Provenance
from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.errors import CheckpointError, NibbleflowError, UnsupportedError
from nibbleflow.files.atomic import new_folder, require_vacant
from nibbleflow.formats.quantization import W4A4, W4A16
from nibbleflow.models.parameters import Parameter
from nibbleflow.options.common import Device
from nibbleflow.quantize.calibration import MAX_TOKENS_EACH, Calibration
from nibbleflow.quantize.export import finish_export, library_versions
from nibbleflow.quantize.foreign import finish_foreign, open_foreign, scaled_modules
from nibbleflow.quantize.options import Recipe
from nibbleflow.quantize.recipes.modelopt import run_modelopt
from nibbleflow.quantize.selection import select
from nibbleflow.quantize.source import open_source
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
    foreign = unsupported_reason(snapshot.path)
    if foreign and not recipe.modelopt_config:
        raise UnsupportedError(
            f"{foreign} --recipe modelopt:NVFP4_DEFAULT_CFG takes what transformers loads."
        )
    chosen = list[Parameter]()
    notes = list[str]()
    if foreign:
        source = open_foreign(snapshot.path)
        context = MAX_TOKENS_EACH
    else:
        # The quick recipes check values as they read them, because a pass of its own would double their time.
        source = open_source(snapshot, check_values=recipe.name not in ("max", "search"))
        model = source.description.architecture
        (chosen, notes) = select(model, recipe.exclude)
        context = model.context_length
    needs_text = not (recipe.name == "max" and recipe.weight_only)
    sequences = calibration.tokenize(load_tokenizer(source.folder), context) if needs_text else []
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
    if recipe.modelopt_config:
        with new_folder(out, source.size // 2) as draft:
            algorithm = run_modelopt(source, recipe.modelopt_config, sequences, where, draft)
            return _finish_modelopt(draft, source, algorithm, provenance)
    assert isinstance(source, Checkpoint)
    try:
        return StreamingRun(source, recipe, chosen, sequences, where).write(out, provenance)
    except torch.OutOfMemoryError:
        raise NibbleflowError("One layer did not fit in the GPU's free memory. Use --device cpu.") from None
    finally:
        torch.cuda.empty_cache()  # an engine needs the card next


def _finish_modelopt(draft: Path, source: WeightFiles, algorithm: str, provenance: Provenance) -> Manifest:
    try:
        if isinstance(source, Checkpoint) and algorithm in (W4A4, W4A16):
            # From the shards, because ModelOpt's own list of excluded modules leaves out experts.
            return finish_export(draft, source, algorithm, scaled_modules(open_weights(draft)), provenance)
        what = f"the format {algorithm}" if isinstance(source, Checkpoint) else "this architecture"
        provenance.notes.append(
            f"nibbleflow cannot serve {what}; only shards, values and scales were checked"
        )
        return finish_foreign(draft, source.folder, algorithm, provenance)
    except CheckpointError as error:
        raise CheckpointError(
            f"The output of {provenance.recipe}", error.faults, "Nothing was written."
        ) from None
