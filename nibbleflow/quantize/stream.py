"""Quantizes a layer at a time, so that memory follows the largest layer and not the model."""

import ctypes
import hashlib
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import torch

from nibbleflow.checkpoint.manifest import Manifest, Provenance
from nibbleflow.checkpoint.pretrained.folder import PretrainedCheckpoint
from nibbleflow.files.code_identity import quantizer_identity
from nibbleflow.files.writer import ShardWriter, total_bytes
from nibbleflow.formats.quantization import W4A4, W4A16
from nibbleflow.progress import show_progress
from nibbleflow.quantize.background import BackgroundWriter, prefetch
from nibbleflow.quantize.calibrate.layer_loader import Parameters
from nibbleflow.quantize.calibrate.smoothing import Smoothing, foldable_parameters
from nibbleflow.quantize.calibrate.streamed_model import StreamedModel
from nibbleflow.quantize.export import finish_export
from nibbleflow.quantize.layer_quantizer import LayerQuantizer
from nibbleflow.quantize.options import Recipe
from nibbleflow.quantize.output_layout import copy_weights, plan_output
from nibbleflow.quantize.report import REPORT, QuantizationReport
from nibbleflow.quantize.selection import Selection
from nibbleflow.quantize.staging import Progress, StagingFolder, open_staging_folder

log = logging.getLogger(__name__)
SAVE_INTERVAL_SECONDS = 20


class StreamingRun:
    """One run of a streaming recipe, which quantizes the selected targets and copies every other tensor."""

    def __init__(
        self,
        source: PretrainedCheckpoint,
        recipe: Recipe,
        selection: Selection,
        sequences: list[list[int]],
        device: str,
    ) -> None:
        self._source = source
        self._recipe = recipe
        self._selection = selection
        self._sequences = sequences
        self._device = torch.device(device)
        self._layout = plan_output(source, selection, recipe)
        self._foldable = foldable_parameters(source, selection, self._layout) if recipe.smooths else {}
        self._model = StreamedModel(source, sequences, 2 if recipe.is_sequential else 1, self._device)

    def write(self, out: Path, provenance: Provenance, report: QuantizationReport) -> Manifest:
        """Quantize into `out` and complete `report`, resuming an interrupted run with the same inputs."""
        headers = self._layout.headers
        with open_staging_folder(out, self._resume_key(provenance), total_bytes(headers)) as staging:
            with (
                torch.no_grad(),
                _tuned_for(self._device),
                closing(self._model),
                BackgroundWriter(ShardWriter(staging.path, headers)) as writer,
            ):
                report = self._quantize_layers(staging, writer, report)
            (staging.path / REPORT).write_text(report.model_dump_json(indent=1) + "\n")
            return finish_export(
                staging.path,
                self._source.folder,
                W4A16 if self._recipe.weight_only else W4A4,
                self._with_notes(provenance, report),
                writer.shard_hashes,
                self._recipe.format,
            )

    def _resume_key(self, provenance: Provenance) -> str:
        """Hash all that decides the output's bytes."""
        source = self._source
        files = [(shard, (source.folder / shard.name).stat().st_mtime_ns) for shard in source.shards]
        machine = torch.cuda.get_device_name() if self._device.type == "cuda" else torch.get_num_threads()
        choices = (self._recipe, self._selection, self._sequences)
        inputs = (files, source.config, choices, provenance, machine, quantizer_identity())
        return hashlib.sha256(repr(inputs).encode()).hexdigest()

    def _resume(self, progress: Progress | None) -> Progress | None:
        """Take the batches to where an interrupted run left them, and return its progress if that worked."""
        self._model.start()
        if not progress:
            return None
        self._model.skip_to(progress.layers_done, progress.outputs_on(self._device))
        if self._model.fingerprint() == progress.fingerprint:
            log.info("Carrying on after layer %d of %d", progress.layers_done, len(self._model.layer_paths))
            return progress
        log.info("Starting again: this model's layers hand on more than was saved of the interrupted run")
        self._model.start()
        return None

    def _quantize_layers(
        self, staging: StagingFolder, writer: BackgroundWriter, report: QuantizationReport
    ) -> QuantizationReport:
        """Quantize the layers that no earlier run reached, saving progress at intervals."""
        if not staging.saved_progress:  # or they are on the disk already
            written_later = set(self._foldable.values())
            carried = [names for names in self._layout.carried.items() if names[0] not in written_later]
            middle = len(carried) // 2  # one half holds the embedding, and the other the head
            for half in (carried[:middle], carried[middle:]):
                writer.submit(partial(copy_weights, self._source, dict(half), writer))
        progress = self._resume(staging.saved_progress)
        report = progress.report if progress else report
        smoothing = Smoothing(self._foldable, self._layout, writer, report) if self._recipe.smooths else None
        first_layer = progress.layers_done if progress else 0
        num_layers = len(self._model.layer_paths)
        indices = range(first_layer, num_layers)
        saved_at = time.monotonic()
        with (
            show_progress("Quantizing", num_layers, "layers", first_layer) as advance,
            prefetch(self._model.read_layer, indices) as layers,
        ):
            for index in indices:
                self._quantize_layer(index, next(layers), writer, report, smoothing)
                _release_free_memory()
                advance(1)
                if time.monotonic() - saved_at < SAVE_INTERVAL_SECONDS:
                    continue
                layers_done = index + 1
                writer.fsync()
                staging.save_progress(
                    Progress(layers_done, self._model.last_outputs(), self._model.fingerprint(), report)
                )
                saved_at = time.monotonic()
        return report

    def _quantize_layer(
        self,
        index: int,
        parameters: Parameters,
        writer: BackgroundWriter,
        report: QuantizationReport,
        smoothing: Smoothing | None,
    ) -> None:
        quantizer = LayerQuantizer(self._recipe, writer, report)
        targets = self._selection.targets[self._model.layer_paths[index]]
        self._model.quantize_layer(index, parameters, targets, quantizer, smoothing)
        quantizer.write_input_scales()
        drift = self._model.drift()
        if drift is not None:
            report.drift.append(round(drift, 5))

    def _with_notes(self, provenance: Provenance, report: QuantizationReport) -> Provenance:
        if not self._sequences:
            return provenance
        notes = list(provenance.notes)
        for kind, unreached in (
            ("experts", report.unreached_experts()),
            ("modules", report.unreached_modules()),
        ):
            if unreached:
                notes.append(
                    f"{len(unreached)} {kind} got no calibration token, such as {unreached[0]}; "
                    f"{REPORT} lists them"
                )
        if skipped := report.not_smoothed:
            notes.append(
                f"The inputs of {len(skipped)} of {len(skipped) + len(report.smoothed)} GEMMs, such as "
                f"{skipped[0]}, could not be smoothed without changing the model"
            )
        return provenance.model_copy(update={"notes": notes})


def _release_free_memory() -> None:
    """Return the heap's holes to the system. glibc otherwise grows by about half a layer for each layer."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


@contextmanager
def _tuned_for(device: torch.device) -> Iterator[None]:
    """Allow TF32 and switch threads more often, if the device is a GPU."""
    allow_tf32 = torch.backends.cuda.matmul.allow_tf32
    switch_interval = sys.getswitchinterval()
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = True  # its error is far below that of 4-bit weights
        sys.setswitchinterval(2e-4)  # each kernel launch must win the GIL back from readers and writers
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = allow_tf32
        sys.setswitchinterval(switch_interval)
