"""Takes the calibration batches through transformers' model, one decoder layer at a time."""

from collections.abc import Iterator
from typing import Any

import torch

from nibbleflow.checkpoint.pretrained.folder import PretrainedCheckpoint
from nibbleflow.errors import UnsupportedError
from nibbleflow.quantize.calibrate.batches import make_batches
from nibbleflow.quantize.calibrate.folds import LoadedLayer
from nibbleflow.quantize.calibrate.layer import DenseGemm, LayerCalibration
from nibbleflow.quantize.calibrate.layer_loader import LayerLoader, Parameters
from nibbleflow.quantize.calibrate.paused_forward import PausedForward, hidden_states_of, pause_at_layers
from nibbleflow.quantize.calibrate.smoothing import Smoothing
from nibbleflow.quantize.layer_quantizer import LayerQuantizer
from nibbleflow.quantize.selection import Target


class StreamedModel:
    """The source model, with the calibration batches paused before its next layer."""

    def __init__(
        self, source: PretrainedCheckpoint, sequences: list[list[int]], num_paths: int, device: torch.device
    ) -> None:
        self._source = source
        self._num_paths = num_paths
        self._loader = LayerLoader(source, device)
        self.layer_paths = self._loader.layer_paths
        self._batches = make_batches(sequences, device)
        self._forwards: list[list[PausedForward]] = []  # by batch and path
        pause_at_layers(self._loader.model)

    def start(self) -> None:
        """Run every batch from the beginning up to the first layer."""
        self.close()
        if not self._batches:
            return
        model = self._loader.model
        self._loader.load_outside_layers()
        self._forwards = [
            [PausedForward(model, batch.input_ids) for _ in range(self._num_paths)] for batch in self._batches
        ]
        self._loader.unload_module(model.get_input_embeddings())

    def close(self) -> None:
        """Free the paused batches."""
        for forward in self._every_forward():
            forward.close()
        self._forwards = []

    def read_layer(self, index: int) -> Parameters:
        """Read a layer's parameters onto the device. Another thread may do this ahead of time."""
        return self._loader.read_layer(index)

    def quantize_layer(
        self,
        index: int,
        parameters: Parameters,
        targets: list[Target],
        quantizer: LayerQuantizer,
        smoothing: Smoothing | None,
    ) -> None:
        """Smooth and quantize a layer, and take the batches through it. This uses up `parameters`."""
        # A looped model comes back to layers that were calibrated at their first turn.
        while (earlier := self._next_layer()) < index:
            self._run_layer(earlier, self.read_layer(earlier), [], quantizer, None)
        self._run_layer(index, parameters, targets, quantizer, smoothing)

    def last_outputs(self) -> list[Any]:
        """Return what the last layer that ran gave each batch and path."""
        return [forward.last_output for forward in self._every_forward()]

    def skip_to(self, index: int, outputs: list[Any]) -> None:
        """Pass over the layers before `index`, the last of which had given these `last_outputs`."""
        for forward, output in zip(self._every_forward(), outputs, strict=True):
            while forward.call and forward.call.layer_index < index:
                forward.resume(output)

    def fingerprint(self) -> list[float]:
        """Sum up the arguments with which the first batch is waiting."""
        return [
            total
            for paths in self._forwards[:1]
            for forward in paths
            if forward.call
            for total in forward.call.fingerprint()
        ]

    def drift(self) -> float | None:
        """Measure the relative error of the quantized path's hidden states, on average over the tokens."""
        errors = []
        for batch, paths in zip(self._batches, self._forwards, strict=True):
            outputs = [forward.last_output for forward in paths]
            hidden_states = list(map(hidden_states_of, outputs))
            if len(paths) == 1 or not isinstance(hidden_states[0], torch.Tensor):
                return None
            reference, quantized = map(batch.by_token, hidden_states)
            if reference is None or quantized is None:
                return None
            errors.append((quantized - reference).norm(dim=1) / reference.norm(dim=1).clamp(min=1e-30))
        return float(torch.cat(errors).mean()) if errors else None

    def _run_layer(
        self,
        index: int,
        parameters: Parameters,
        targets: list[Target],
        quantizer: LayerQuantizer,
        smoothing: Smoothing | None,
    ) -> None:
        path = self.layer_paths[index]
        is_called = self._next_layer() == index  # text passes over some layers, such as cross-attention
        calls = (
            [[forward.call for forward in paths if forward.call] for paths in self._forwards]
            if is_called
            else []
        )
        batches = self._batches if is_called else []
        layer = self._loader.layers[path]
        with self._loader.loaded(path, parameters, targets) as experts:
            if smoothing:
                smoothing.smooth_layer(
                    LoadedLayer(path, layer, experts, targets), batches, [paths[0] for paths in calls]
                )
            gemms = [
                DenseGemm(target, list(map(self._loader.owner, target.parameters)))
                for target in targets
                if not target.layout.experts
            ]
            calibration = LayerCalibration(layer, gemms, experts, quantizer)
            outputs = calibration.run(batches, calls)
        for forward, output in zip(
            self._every_forward(), (output for paths in outputs for output in paths), strict=False
        ):
            forward.resume(output)

    def _every_forward(self) -> Iterator[PausedForward]:
        for paths in self._forwards:
            yield from paths

    def _next_layer(self) -> int:
        """Return the index of the layer at which the batches wait, or the number of layers at the end."""
        done = len(self.layer_paths)
        indices = {forward.call.layer_index if forward.call else done for forward in self._every_forward()}
        if len(indices) > 1:
            raise UnsupportedError(
                f"{self._source.summary.name} takes each batch through other layers, so they cannot be "
                "calibrated one at a time. Use --recipe max --weight-only, or a recipe of ModelOpt's."
            )
        return min(indices, default=done)
