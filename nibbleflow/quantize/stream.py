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
from nibbleflow.files.writer import ShardWriter, TensorHeader, size_of
from nibbleflow.formats.quantization import FLOATS, W4A4, W4A16
from nibbleflow.models.parameters import Parameter, parameters
from nibbleflow.quantize.background import Output, one_ahead
from nibbleflow.quantize.draft import Draft, Progress, open_draft
from nibbleflow.quantize.export import declared_as, finish_export
from nibbleflow.quantize.layer import LayerPass
from nibbleflow.quantize.options import Recipe
from nibbleflow.quantize.report import REPORT, QuantizationReport
from nibbleflow.quantize.sink import LayerSink, Store
from nibbleflow.quantize.source import embed, read_checked, read_parameter

log = logging.getLogger(__name__)
SAVE_SECONDS = 20
SPARE_TOKENS = {"max": 0, "search": 256, "gptq": 1024}


class StreamingRun:
    def __init__(
        self,
        source: Checkpoint,
        recipe: Recipe,
        chosen: list[Parameter],
        sequences: list[list[int]],
        device: str,
    ) -> None:
        self._source = source
        self._recipe = recipe
        self._sequences = sequences
        self._model = source.description.architecture
        self._device = torch.device(device)
        self._needed = _by_layer(parameters(self._model))
        self._chosen = _by_layer(chosen)
        self._packed = {module for parameter in chosen for module, _ in parameter.modules()}
        self._algorithm = W4A16 if recipe.weight_only else W4A4

    def write(self, out: Path, provenance: Provenance) -> Manifest:
        entries = self._entries()
        with open_draft(out, self._key(provenance), sum(map(size_of, entries.values()))) as draft:
            left = range(draft.saved.layers_done if draft.saved else 0, self._model.layers)
            with (
                torch.no_grad(),
                _tuned_for(self._device),
                one_ahead(self._read_layer, left) as layers,
                Output(ShardWriter(draft.folder, entries)) as output,
            ):
                report = self._all_layers(draft, output, layers, draft.saved or self._begin(output, entries))
            (draft.folder / REPORT).write_text(report.model_dump_json(indent=1) + "\n")
            if self._sequences and (idle := report.unreached_experts()):
                note = f"{len(idle)} experts got no calibration token, such as {idle[0]}; {REPORT} lists them"
                provenance = provenance.model_copy(update={"notes": [*provenance.notes, note]})
            return finish_export(
                draft.folder,
                self._source,
                self._algorithm,
                self._packed,
                provenance,
                output.hashed,
                self._recipe.format,
            )

    def _entries(self) -> dict[str, TensorHeader]:
        description = replace(
            self._source.description,
            quantization=declared_as(self._model, self._algorithm, self._packed, self._recipe.format),
        )
        return {
            name: (self._source.tensors[name].dtype if need.dtypes == FLOATS else need.dtypes[0], need.shape)
            for name, need in expected_tensors(description)
        }

    def _key(self, provenance: Provenance) -> str:
        source = self._source
        cuda = self._device.type == "cuda"
        files = [(shard, (source.folder / shard.name).stat().st_mtime_ns) for shard in source.shards]
        machine = torch.cuda.get_device_name() if cuda else torch.get_num_threads()
        inputs = (files, self._model, self._recipe, self._sequences, provenance, machine)
        return hashlib.sha256(repr(inputs).encode()).hexdigest()

    def _begin(self, output: Output, entries: dict[str, TensorHeader]) -> Progress:
        def copy(names: list[str]) -> None:
            for name in names:
                done = 0
                for piece in read_checked(self._source, name):
                    output.write_now({name: as_bytes(piece)}, done)
                    done += piece.nbytes

        kept = [n for n in entries if n.rpartition(".")[0] not in self._packed or n.endswith(".bias")]
        for half in (kept[: len(kept) // 2], kept[len(kept) // 2 :]):  # the embedding's, and the head's
            output.add(partial(copy, half))
        streams = embed(self._source, self._sequences, self._device)
        return Progress(
            0, streams.repeat(2 if self._recipe.name == "gptq" else 1, 1, 1), QuantizationReport()
        )

    def _all_layers(
        self, draft: Draft, output: Output, layers: Iterator[dict[str, torch.Tensor]], start: Progress
    ) -> QuantizationReport:
        streams = start.streams.to(self._device)
        report = start.report
        total = self._model.layers
        if first := start.layers_done:
            log.info("Carrying on after layer %d of %d", first, total)
        began = saved = time.monotonic()
        bar = tqdm(range(first, total), "Quantizing", total, False, disable=None, initial=first)
        for index in bar:
            self._one_layer(index, next(layers), streams, output.write, report)
            if (now := time.monotonic()) - saved < SAVE_SECONDS:
                continue
            output.make_durable()
            draft.save(Progress(done := index + 1, streams, report))
            saved = time.monotonic()
            left = (now - began) / (done - first) * (total - done)
            if bar.disable:
                log.info("Layer %d of %d is done; about %s left", done, total, tqdm.format_interval(left))
        return report

    def _read_layer(self, index: int) -> dict[str, torch.Tensor]:
        needed = self._needed[str(index)]
        return {name: read_parameter(self._source, entry, self._device) for name, entry in needed.items()}

    def _one_layer(
        self,
        index: int,
        tensors: dict[str, torch.Tensor],
        streams: torch.Tensor,
        store: Store,
        report: QuantizationReport,
    ) -> None:
        sink = LayerSink(self._recipe, self._chosen[str(index)], store, report)
        layer = LayerPass(self._model, index, tensors, streams, sink.fit)
        layer.attention([len(sequence) for sequence in self._sequences])
        layer.feed_forward(SPARE_TOKENS[self._recipe.name])
        sink.finish()
        if len(streams) == 2:
            drift = (streams[1] - streams[0]).norm(dim=1) / streams[0].norm(dim=1).clamp(min=1e-30)
            report.drift.append(round(float(drift.mean()), 5))


def _by_layer(entries: list[Parameter]) -> dict[str, dict[str, Parameter]]:
    layers: dict[str, dict[str, Parameter]] = defaultdict(dict)
    for entry in entries:
        layer, _, name = entry.name.partition(".")
        layers[layer][name] = entry
    return layers


@contextmanager
def _tuned_for(device: torch.device) -> Iterator[None]:
    before = torch.backends.cuda.matmul.allow_tf32, sys.getswitchinterval()
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = True  # its error is far below that of 4-bit weights
        sys.setswitchinterval(2e-4)  # each kernel launch must win the GIL back from readers and writers
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before[0]
        sys.setswitchinterval(before[1])
