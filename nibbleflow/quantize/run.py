"""Quantizes a model folder into another."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from nibbleflow.checkpoint.chat import read_chat
from nibbleflow.checkpoint.doubts import checkpoint_warnings
from nibbleflow.checkpoint.manifest import Manifest, Provenance
from nibbleflow.checkpoint.pretrained.folder import PretrainedCheckpoint
from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.errors import CheckpointError, NibbleflowError, UnsupportedError
from nibbleflow.files.atomic import new_folder, require_empty_or_absent
from nibbleflow.formats.quantization import W4A4, W4A16
from nibbleflow.options.common import Device
from nibbleflow.quantize.calibrate.sensitivity import measure_sensitivity
from nibbleflow.quantize.calibration import Calibration
from nibbleflow.quantize.export import finish_export, library_versions
from nibbleflow.quantize.measurements import Measurements
from nibbleflow.quantize.misloads import known_misloads
from nibbleflow.quantize.options import DEFAULT_SAMPLED_TOKENS, Recipe
from nibbleflow.quantize.precision import choose_fp8
from nibbleflow.quantize.recipes.modelopt import run_modelopt
from nibbleflow.quantize.report import QuantizationReport, bits_per_weight
from nibbleflow.quantize.sampling import is_cheap_to_sample, sample_sequences
from nibbleflow.quantize.selection import select_targets
from nibbleflow.quantize.source import open_source
from nibbleflow.quantize.stream import StreamingRun
from nibbleflow.quantize.unsupported import finish_unsupported_export

log = logging.getLogger(__name__)


@contextmanager
def _frozen_heap() -> Iterator[None]:
    """Keep the garbage collector off the libraries' objects. One pass over them takes about 0.3 s."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@_frozen_heap()
def quantize(
    snapshot: Snapshot,
    out: Path,
    recipe: Recipe,
    calibration: Calibration,
    device: Device,
    measured: Measurements | None = None,
) -> Manifest:
    """Quantize a snapshot into the folder `out`, which appears only if the result passes `verify`."""
    require_empty_or_absent(out)
    if device == "cuda" and not torch.cuda.is_available():
        raise UnsupportedError("PyTorch sees no CUDA device. Use --device cpu.")
    device_type = "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"
    # The quick recipes check values as they read them, because a pass of its own would double their time.
    source = open_source(snapshot, check_values=recipe.name not in ("max", "search"))
    if recipe.modelopt_config and source.summary.quantization:
        raise UnsupportedError(
            f"ModelOpt's recipes need a 16-bit source, and this is {source.summary.format}. "
            "Use gptq, search or max."
        )
    selection = select_targets(source, recipe)
    measured = measured or Measurements()
    if measured.calibration is None:
        measured.calibration = _calibration_sequences(source, recipe, calibration, torch.device(device_type))
    sequences, calibration_record = measured.calibration
    report = QuantizationReport()
    if recipe.fp8_share:
        if measured.sensitivity is None:
            log.info("Measuring each matrix's sensitivity")
            with _explaining_full_gpu():
                measured.sensitivity = measure_sensitivity(
                    source, selection, recipe, sequences, torch.device(device_type)
                )
        selection, report.sensitivity = choose_fp8(selection, measured.sensitivity, recipe.fp8_share)
        selection.notes.append(
            f"{report.fp8_share:.1%} of the quantized weights are in FP8, "
            f"which makes {bits_per_weight(report.fp8_share):.2f} bits a weight"
        )
    libraries = ["transformers", "nvidia-modelopt"] if recipe.modelopt_config else ["transformers"]
    provenance = Provenance(
        source=snapshot.model,
        source_commit=snapshot.commit,
        lineage=snapshot.lineage,
        recipe=recipe.name,
        calibration=calibration_record,
        libraries=library_versions(*libraries),
        notes=[
            *(f"in the source: {warning}" for warning in checkpoint_warnings(source)),
            *selection.notes,
            *known_misloads(source.summary.model_type, recipe, selection),
        ],
    )
    num_tokens = sum(map(len, sequences))
    log.info("Quantizing with %s on the %s, %d calibration tokens", recipe.name, device_type, num_tokens)
    if recipe.modelopt_config:
        with new_folder(out, source.size // 2) as staging:
            algorithm = run_modelopt(source, recipe.modelopt_config, sequences, device_type, staging)
            return _finish_modelopt(staging, source.folder, algorithm, provenance)
    with _explaining_full_gpu():
        return StreamingRun(source, recipe, selection, sequences, device_type).write(out, provenance, report)


def _calibration_sequences(
    source: PretrainedCheckpoint, recipe: Recipe, calibration: Calibration, device: torch.device
) -> tuple[list[list[int]], dict[str, Any] | None]:
    """Return the tokens to calibrate on, with those that the model samples, and their provenance."""
    if not recipe.needs_calibration:
        return [], None
    folder = source.folder
    sequences = calibration.tokenize(load_tokenizer(folder), source.summary.context_length, read_chat(folder))
    num_sampled = calibration.sampled_tokens
    if (
        num_sampled is None
        and recipe.is_sequential
        and calibration.is_default
        and is_cheap_to_sample(source, device)
    ):
        num_sampled = DEFAULT_SAMPLED_TOKENS
    sampled = []
    if num_sampled:
        with _explaining_full_gpu("The model and its samples", "--sampled-tokens 0"):
            sampled = sample_sequences(source, sequences, num_sampled, device)
    return sequences + sampled, calibration.provenance(sequences, sampled)


@contextmanager
def _explaining_full_gpu(subject: str = "One layer", remedy: str = "--device cpu") -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise NibbleflowError(f"{subject} did not fit in the GPU's free memory. Use {remedy}.") from None
    finally:
        torch.cuda.empty_cache()  # an engine needs the GPU next


def _finish_modelopt(staging: Path, source: Path, algorithm: str, provenance: Provenance) -> Manifest:
    """Make ModelOpt's output self-contained, and verify as much of it as nibbleflow understands."""
    try:
        if algorithm in (W4A4, W4A16):
            # It declares the format again, because ModelOpt's own list of excluded modules leaves out
            # experts.
            return finish_export(staging, source, algorithm, provenance)
        provenance.notes.append(
            f"nibbleflow cannot serve the format {algorithm}; only shards, values and scales were checked"
        )
        return finish_unsupported_export(staging, source, algorithm, provenance)
    except CheckpointError as error:
        raise CheckpointError(
            f"The output of {provenance.recipe}", error.faults, "Nothing was written."
        ) from None
