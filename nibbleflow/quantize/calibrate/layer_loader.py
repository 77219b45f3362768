"""Holds transformers' model without weights, and fills one decoder layer at a time."""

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
from nibbleflow.quantize.calibrate.experts import StackedExperts
from nibbleflow.quantize.selection import Target, can_calibrate, expert_projections

OTHER_MODALITIES = re.compile(r"vision|visual|audio|multi_?modal|mm_projector")
Parameters = dict[str, torch.Tensor]


class LayerLoader:
    """The source model in float32, on the meta device but for the parts that have been loaded."""

    def __init__(self, source: PretrainedCheckpoint, device: torch.device) -> None:
        self._source = source
        self._device = device
        self.model = build_skeleton(source.config)
        self.layers = decoder_layers(self.model)
        self.layer_paths = list(self.layers)
        compute_buffers(self.model, device)
        for module in self.model.modules():
            if isinstance(module, torch.nn.Embedding):  # it stays in its stored type, being large
                module.register_forward_hook(lambda _module, _inputs, rows: rows.float())

    def load_outside_layers(self) -> None:
        """Load what text passes through before and after the layers, except the head."""
        head = self.model.get_output_embeddings()
        layers = tuple(f"{path}." for path in self.layer_paths)
        names = [
            name
            for name in self.model.state_dict()
            if not (name.startswith(layers) or OTHER_MODALITIES.search(name) or self.owner(name) is head)
        ]
        self._assign(self._read(names))

    def load_head(self) -> None:
        """Load the output embeddings."""
        self._assign(self._read(self._names_in(self.model.get_output_embeddings())))

    def unload_module(self, module: torch.nn.Module) -> None:
        """Free a module's own parameters."""
        self._unload(self._names_in(module))

    def read_layer(self, index: int) -> Parameters:
        """Read a layer's parameters onto the device. Another thread may do this ahead of time."""
        path = self.layer_paths[index]
        return self._read([f"{path}.{name}" for name in self.layers[path].state_dict()])

    @contextmanager
    def loaded(
        self, path: str, parameters: Parameters, targets: list[Target]
    ) -> Iterator[dict[Any, StackedExperts]]:
        """Fill a layer for a while, and yield its stacked experts by their modules."""
        experts = {}
        for name, module in self.layers[path].named_modules(prefix=path):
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

    def owner(self, name: str) -> Any:
        """Return the module that holds a parameter."""
        return self.model.get_submodule(name.rpartition(".")[0])

    def _read(self, names: list[str]) -> Parameters:
        stored_as = {name: stored for name in names if (stored := stored_parameter(self._source, name))}
        loaded = load_parameters(self._source, stored_as.values(), self._device, torch.bfloat16)
        return {name: loaded[stored] for name, stored in stored_as.items()}

    def _assign(self, parameters: Parameters) -> None:
        for name, values in parameters.items():
            stays = isinstance(self.owner(name), torch.nn.Embedding) or not values.is_floating_point()
            assign(self.model, {name: values if stays else values.float()})

    def _unload(self, names: list[str]) -> None:
        for name in names:
            assign(self.model, {name: getattr(self.owner(name), name.rpartition(".")[2]).to("meta")})

    def _names_in(self, module: torch.nn.Module) -> list[str]:
        return [name for name in self.model.state_dict() if self.owner(name) is module]


def _find_router(parameters: Parameters, up: torch.Tensor, experts: Any) -> torch.Tensor | None:
    """Find the matrix [experts, hidden] by which a layer scores its experts."""
    shape = (len(up), up.shape[1] if is_transposed(experts) else up.shape[2])
    routers = [
        values
        for name, values in parameters.items()
        if values.shape == shape and re.search(r"router|\.gate\.", name)
    ]
    return routers[0].float() if routers else None
