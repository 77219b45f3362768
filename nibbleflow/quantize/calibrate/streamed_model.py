"""Holds transformers' model with one decoder layer in memory at a time, and the batches that wait at it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from nibbleflow.checkpoint.pretrained.folder import PretrainedCheckpoint
from nibbleflow.checkpoint.pretrained.loading import assign, load_parameters, stored_parameter
from nibbleflow.checkpoint.pretrained.skeleton import (
    build_skeleton,
    compute_buffers,
    decoder_layers,
    is_stacked_experts,
    is_transposed,
)
from nibbleflow.errors import UnsupportedError
from nibbleflow.quantize.calibrate.batches import make_batches
from nibbleflow.quantize.calibrate.experts import StackedExperts
from nibbleflow.quantize.calibrate.layer import DenseGemm, LayerCalibration
from nibbleflow.quantize.calibrate.paused_forward import PausedForward, pause_at_layers
from nibbleflow.quantize.layer_quantizer import LayerQuantizer
from nibbleflow.quantize.selection import Target, can_calibrate, expert_projections

OTHER_MODALITIES = re.compile(r"vision|visual|audio|multi_?modal|mm_projector")
Parameters = dict[str, torch.Tensor]


class StreamedModel:
    """The source model in float32, with the calibration batches paused before its next layer."""

    def __init__(
        self, source: PretrainedCheckpoint, sequences: list[list[int]], num_paths: int, device: torch.device
    ) -> None:
        self._source = source
        self._device = device
        self._num_paths = num_paths
        self._model = build_skeleton(source.config)
        self._layers = decoder_layers(self._model)
        self.layer_paths = list(self._layers)
        self._batches = make_batches(sequences, device)
        self._forwards: list[list[PausedForward]] = []  # by batch and path
        compute_buffers(self._model, device)
        pause_at_layers(self._model)
        for module in self._model.modules():
            if isinstance(module, torch.nn.Embedding):  # it stays in its stored type, being large
                module.register_forward_hook(lambda _module, _inputs, rows: rows.float())

    def start(self) -> None:
        """Run every batch from the beginning up to the first layer."""
        self.close()
        if not self._batches:
            return
        head = self._model.get_output_embeddings()
        layers = tuple(f"{path}." for path in self.layer_paths)
        names = [
            name
            for name in self._model.state_dict()
            if not (name.startswith(layers) or OTHER_MODALITIES.search(name) or self._owner(name) is head)
        ]
        self._assign(self._read(names))
        self._forwards = [
            [PausedForward(self._model, batch.input_ids) for _ in range(self._num_paths)]
            for batch in self._batches
        ]
        embedding = self._model.get_input_embeddings()
        self._unload([name for name in names if self._owner(name) is embedding])

    def close(self) -> None:
        """Free the paused batches."""
        for forward in self._every_forward():
            forward.close()
        self._forwards = []

    def read_layer(self, index: int) -> Parameters:
        """Read a layer's parameters onto the device. Another thread may do this ahead of time."""
        path = self.layer_paths[index]
        return self._read([f"{path}.{name}" for name in self._layers[path].state_dict()])

    def quantize_layer(
        self, index: int, parameters: Parameters, targets: list[Target], quantizer: LayerQuantizer
    ) -> None:
        """Quantize a layer's targets, and take the batches through it. This uses up `parameters`."""
        # A looped model comes back to layers that were calibrated at their first turn.
        while (earlier := self._next_layer()) < index:
            self._run_layer(earlier, self.read_layer(earlier), [], quantizer)
        self._run_layer(index, parameters, targets, quantizer)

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
            hidden_states = [output[0] if isinstance(output, tuple | list) else output for output in outputs]
            if len(paths) == 1 or not isinstance(hidden_states[0], torch.Tensor):
                return None
            reference, quantized = map(batch.by_token, hidden_states)
            if reference is None or quantized is None:
                return None
            errors.append((quantized - reference).norm(dim=1) / reference.norm(dim=1).clamp(min=1e-30))
        return float(torch.cat(errors).mean()) if errors else None

    def _run_layer(
        self, index: int, parameters: Parameters, targets: list[Target], quantizer: LayerQuantizer
    ) -> None:
        path = self.layer_paths[index]
        is_called = self._next_layer() == index  # text passes over some layers, such as cross-attention
        calls = (
            [[forward.call for forward in paths if forward.call] for paths in self._forwards]
            if is_called
            else []
        )
        with self._loaded(path, parameters, targets) as experts:
            gemms = [
                DenseGemm(target, list(map(self._owner, target.parameters)))
                for target in targets
                if not target.layout.experts
            ]
            calibration = LayerCalibration(self._layers[path], gemms, experts, quantizer)
            outputs = calibration.run(self._batches if is_called else [], calls)
        for forward, output in zip(
            self._every_forward(), (output for paths in outputs for output in paths), strict=False
        ):
            forward.resume(output)

    def _every_forward(self) -> Iterator[PausedForward]:
        for paths in self._forwards:
            yield from paths

    def _next_layer(self) -> int:
        """Return the index of the layer at which the batches wait, or the number of layers at the end."""
        done = len(self._layers)
        indices = {forward.call.layer_index if forward.call else done for forward in self._every_forward()}
        if len(indices) > 1:
            raise UnsupportedError(
                f"{self._source.summary.name} takes each batch through other layers, so they cannot be "
                "calibrated one at a time. Use --recipe max --weight-only, or a recipe of ModelOpt's."
            )
        return min(indices, default=done)

    @contextmanager
    def _loaded(
        self, path: str, parameters: Parameters, targets: list[Target]
    ) -> Iterator[dict[Any, StackedExperts]]:
        """Fill a layer for a while, and yield its stacked experts by their modules."""
        experts = {}
        for name, module in self._layers[path].named_modules(prefix=path):
            if is_stacked_experts(module) and can_calibrate(module, self._source):
                stacks = [parameters.pop(f"{name}.{projection}") for projection in expert_projections(module)]
                own_targets = [target for target in targets if target.parameters[0].startswith(f"{name}.")]
                experts[module] = StackedExperts(
                    module, stacks, own_targets, _find_router(parameters, stacks[0], module)
                )
        names = list(parameters)
        self._assign(parameters)
        parameters.clear()
        try:
            yield experts
        finally:
            self._unload(names)

    def _read(self, names: list[str]) -> Parameters:
        stored_as = {name: stored for name in names if (stored := stored_parameter(self._source, name))}
        loaded = load_parameters(self._source, stored_as.values(), self._device, torch.bfloat16)
        return {name: loaded[stored] for name, stored in stored_as.items()}

    def _assign(self, parameters: Parameters) -> None:
        for name, values in parameters.items():
            stays = isinstance(self._owner(name), torch.nn.Embedding) or not values.is_floating_point()
            assign(self._model, {name: values if stays else values.float()})

    def _unload(self, names: list[str]) -> None:
        for name in names:
            assign(self._model, {name: getattr(self._owner(name), name.rpartition(".")[2]).to("meta")})

    def _owner(self, name: str) -> Any:
        return self._model.get_submodule(name.rpartition(".")[0])


def _find_router(parameters: Parameters, up: torch.Tensor, experts: Any) -> torch.Tensor | None:
    """Find the matrix [experts, hidden] by which a layer scores its experts."""
    shape = (len(up), up.shape[1] if is_transposed(experts) else up.shape[2])
    routers = [
        values
        for name, values in parameters.items()
        if values.shape == shape and re.search(r"router|\.gate\.", name)
    ]
    return routers[0].float() if routers else None
