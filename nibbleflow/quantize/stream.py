"""Quantizes a layer at a time, so that memory follows the largest layer and not the model."""

import hashlib
import logging
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.checkpoint.inventory import expected_tensors
from nibbleflow.checkpoint.manifest import Manifest, Provenance
from nibbleflow.checkpoint.tensors import as_bytes
from nibbleflow.files.writer import ShardWriter, TensorHeader, total_bytes
from nibbleflow.formats.quantization import FLOATS, W4A4, W4A16
from nibbleflow.models.parameters import Parameter, parameters
from nibbleflow.quantize.background import BackgroundWriter, prefetch
from nibbleflow.quantize.export import finish_export, output_quantization
from nibbleflow.quantize.layer_forward import LayerForward
from nibbleflow.quantize.layer_quantizer import LayerQuantizer, WriteTensors
from nibbleflow.quantize.options import Recipe
from nibbleflow.quantize.report import REPORT, QuantizationReport
from nibbleflow.quantize.source import embed, read_checked_chunks, read_parameter
from nibbleflow.quantize.staging import Progress, StagingFolder, open_staging_folder

log = logging.getLogger(__name__)
SAVE_INTERVAL_SECONDS = 20
MIN_EXPERT_TOKENS = {"max": 0, "search": 256, "gptq": 1024}  # by recipe; unrouted tokens fill the gap


class StreamingRun:
    """One run of a streaming recipe, which quantizes `targets` and copies every other tensor."""

    def __init__(
        self,
        source: Checkpoint,
        recipe: Recipe,
        targets: list[Parameter],
        sequences: list[list[int]],
        device: str,
    ) -> None:
        self._source = source
        self._recipe = recipe
        self._sequences = sequences
        self._model = source.description.architecture
        self._device = torch.device(device)
        self._layer_parameters = _group_by_layer(parameters(self._model))
        self._layer_targets = _group_by_layer(targets)
        self._packed_modules = {module for parameter in targets for module, _ in parameter.modules()}
        self._algorithm = W4A16 if recipe.weight_only else W4A4

    def write(self, out: Path, provenance: Provenance) -> Manifest:
        """Quantize into the folder `out`, resuming an interrupted run that had the same inputs."""
        headers = self._output_headers()
        with open_staging_folder(out, self._resume_key(provenance), total_bytes(headers)) as staging:
            progress = staging.saved_progress
            first_layer = progress.layers_done if progress else 0
            with (
                torch.no_grad(),
                _tuned_for(self._device),
                prefetch(self._read_layer, range(first_layer, self._model.layers)) as layers,
                BackgroundWriter(ShardWriter(staging.path, headers)) as writer,
            ):
                report = self._quantize_layers(
                    staging, writer, layers, progress or self._start(writer, headers)
                )
            (staging.path / REPORT).write_text(report.model_dump_json(indent=1) + "\n")
            return finish_export(
                staging.path,
                self._source,
                self._algorithm,
                self._packed_modules,
                self._note_unreached_experts(provenance, report),
                writer.shard_hashes,
                self._recipe.format,
            )

    def _note_unreached_experts(self, provenance: Provenance, report: QuantizationReport) -> Provenance:
        if not self._sequences:
            return provenance
        experts = report.unreached_experts()
        if not experts:
            return provenance
        note = f"{len(experts)} experts got no calibration token, such as {experts[0]}; {REPORT} lists them"
        return provenance.model_copy(update={"notes": [*provenance.notes, note]})

    def _output_headers(self) -> dict[str, TensorHeader]:
        """Return the dtype and shape of every output tensor. An unquantized one keeps the source's dtype."""
        quantization = output_quantization(
            self._model, self._algorithm, self._packed_modules, self._recipe.format
        )
        headers = {}
        for name, spec in expected_tensors(replace(self._source.description, quantization=quantization)):
            dtype = self._source.tensors[name].dtype if spec.dtypes == FLOATS else spec.dtypes[0]
            headers[name] = (dtype, spec.shape)
        return headers

    def _resume_key(self, provenance: Provenance) -> str:
        """Hash all that decides the output's bytes."""
        source = self._source
        files = [(shard, (source.folder / shard.name).stat().st_mtime_ns) for shard in source.shards]
        machine = torch.cuda.get_device_name() if self._device.type == "cuda" else torch.get_num_threads()
        inputs = (files, self._model, self._recipe, self._sequences, provenance, machine)
        return hashlib.sha256(repr(inputs).encode()).hexdigest()

    def _start(self, writer: BackgroundWriter, headers: dict[str, TensorHeader]) -> Progress:
        """Start copying the unquantized tensors, and embed the calibration tokens."""
        unquantized = [
            name
            for name in headers
            if name.rpartition(".")[0] not in self._packed_modules or name.endswith(".bias")
        ]
        middle = len(unquantized) // 2  # one half holds the embedding, and the other the head
        writer.submit(partial(self._copy_tensors, writer, unquantized[:middle]))
        writer.submit(partial(self._copy_tensors, writer, unquantized[middle:]))
        embeddings = embed(self._source, self._sequences, self._device)
        num_paths = 2 if self._recipe.name == "gptq" else 1
        return Progress(0, embeddings.repeat(num_paths, 1, 1), QuantizationReport())

    def _copy_tensors(self, writer: BackgroundWriter, names: list[str]) -> None:
        for name in names:
            byte_offset = 0
            for chunk in read_checked_chunks(self._source, name):
                writer.write_blocking({name: as_bytes(chunk)}, byte_offset)
                byte_offset += chunk.nbytes

    def _quantize_layers(
        self,
        staging: StagingFolder,
        writer: BackgroundWriter,
        layers: Iterator[dict[str, torch.Tensor]],
        progress: Progress,
    ) -> QuantizationReport:
        """Quantize the layers that `progress` has not reached, saving new progress at intervals."""
        residuals = progress.residuals.to(self._device)
        report = progress.report
        num_layers = self._model.layers
        first_layer = progress.layers_done
        if first_layer:
            log.info("Carrying on after layer %d of %d", first_layer, num_layers)
        started_at = time.monotonic()
        saved_at = started_at
        bar = tqdm(
            range(first_layer, num_layers),
            desc="Quantizing",
            total=num_layers,
            leave=False,
            disable=None,
            initial=first_layer,
        )
        for layer_index in bar:
            self._quantize_layer(layer_index, next(layers), residuals, writer.write, report)
            now = time.monotonic()
            if now - saved_at < SAVE_INTERVAL_SECONDS:
                continue
            layers_done = layer_index + 1
            writer.fsync()
            staging.save_progress(Progress(layers_done, residuals, report))
            saved_at = time.monotonic()
            if bar.disable:
                seconds_per_layer = (now - started_at) / (layers_done - first_layer)
                time_left = tqdm.format_interval(seconds_per_layer * (num_layers - layers_done))
                log.info("Layer %d of %d is done; about %s left", layers_done, num_layers, time_left)
        return report

    def _read_layer(self, layer_index: int) -> dict[str, torch.Tensor]:
        return {
            name: read_parameter(self._source, parameter, self._device)
            for name, parameter in self._layer_parameters[str(layer_index)].items()
        }

    def _quantize_layer(
        self,
        layer_index: int,
        tensors: dict[str, torch.Tensor],
        residuals: torch.Tensor,
        write_tensors: WriteTensors,
        report: QuantizationReport,
    ) -> None:
        """Quantize and write one layer, advancing `residuals` [paths, tokens, hidden] through it."""
        quantizer = LayerQuantizer(self._recipe, self._layer_targets[str(layer_index)], write_tensors, report)
        forward = LayerForward(self._model, layer_index, tensors, residuals, quantizer.quantize_weights)
        forward.attention([len(sequence) for sequence in self._sequences])
        forward.feed_forward(MIN_EXPERT_TOKENS[self._recipe.name])
        quantizer.write_input_scales()
        if len(residuals) == 2:
            reference, quantized = residuals
            relative_error = (quantized - reference).norm(dim=1) / reference.norm(dim=1).clamp(min=1e-30)
            report.drift.append(round(float(relative_error.mean()), 5))


def _group_by_layer(ungrouped: list[Parameter]) -> dict[str, dict[str, Parameter]]:
    """Key parameters by their layer's number, and then by their names within the layer."""
    layers: dict[str, dict[str, Parameter]] = defaultdict(dict)
    for parameter in ungrouped:
        layer, _, name = parameter.name.partition(".")
        layers[layer][name] = parameter
    return layers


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
