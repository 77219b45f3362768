"""Reads a checkpoint's weights as the parameters of transformers' model, dequantizing those that need it."""

import re
from collections.abc import Iterable, Mapping
from functools import partial

import torch

from nibbleflow.checkpoint.pretrained.binding import Binding
from nibbleflow.checkpoint.pretrained.folder import PretrainedCheckpoint, tied_parameters
from nibbleflow.checkpoint.pretrained.reading import read_stored
from nibbleflow.checkpoint.pretrained.skeleton import Model, build_skeleton, compute_buffers
from nibbleflow.errors import CheckpointError, Fault
from nibbleflow.formats.bits import NOT_FINITE


def load_model(checkpoint: PretrainedCheckpoint, device: torch.device, dtype: torch.dtype) -> Model:
    """Build the whole model in `dtype`, but for the parameters that its family keeps in float32."""
    return fill_model(build_skeleton(checkpoint.config, dtype), checkpoint, device)


def fill_model(model: Model, checkpoint: PretrainedCheckpoint, device: torch.device) -> Model:
    """Give a skeleton the checkpoint's weights, and return it."""
    compute_buffers(model, device)
    in_float32 = [re.compile(rule.replace("*", ".*")) for rule in model._keep_in_fp32_modules_strict or ()]
    loaded: dict[str, torch.Tensor] = {}
    for name, placeholder in model.state_dict().items():
        stored_as = stored_parameter(checkpoint, name)
        if stored_as is None:  # an optional buffer
            assign(model, {name: torch.zeros_like(placeholder, device=device)})
            continue
        if stored_as not in loaded:
            wanted = torch.float32 if any(rule.search(name) for rule in in_float32) else placeholder.dtype
            loaded[stored_as] = load_parameters(checkpoint, [stored_as], device, wanted)[stored_as].to(wanted)
        assign(model, {name: loaded[stored_as].contiguous()})
    return model


def stored_parameter(checkpoint: PretrainedCheckpoint, name: str) -> str | None:
    """Return the parameter whose stored weights `name` takes: itself, or one that it is tied to."""
    ties = tied_parameters(checkpoint.skeleton)
    original = ties.get(name, name)
    group = [name, original, *(tied for tied, other in ties.items() if other == original)]
    return next((member for member in group if member in checkpoint.bindings.by_parameter), None)


def load_parameters(
    checkpoint: PretrainedCheckpoint, names: Iterable[str], device: torch.device, dequantize_to: torch.dtype
) -> dict[str, torch.Tensor]:
    """Read parameters onto a device. Plain ones keep their stored type. NaN and infinity are refused."""
    parameters: dict[str, torch.Tensor] = {}
    for name in names:
        if name not in parameters:
            binding = checkpoint.bindings.by_parameter[name]
            parameters |= _load_binding(checkpoint, binding, device, dequantize_to)
    return parameters


def load_weight(
    checkpoint: PretrainedCheckpoint, name: str, device: torch.device, dequantize_to: torch.dtype
) -> torch.Tensor:
    """Read one stored weight, whether or not the model has a parameter for it."""
    stored = read_stored(checkpoint, checkpoint.weights[name].parts.values(), device)
    return _dequantized(checkpoint, stored, dequantize_to, name)


def assign(model: Model, values: Mapping[str, torch.Tensor]) -> None:
    """Put tensors in the place of a model's parameters and buffers, without copying them."""
    for name, value in values.items():
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        if attribute in module._buffers:
            module._buffers[attribute] = value
        else:
            module._parameters[attribute] = torch.nn.Parameter(value, requires_grad=False)


def _load_binding(
    checkpoint: PretrainedCheckpoint, binding: Binding, device: torch.device, dequantize_to: torch.dtype
) -> dict[str, torch.Tensor]:
    names = binding.weight_names
    stored = read_stored(
        checkpoint, [part for name in names for part in checkpoint.weights[name].parts.values()], device
    )
    read = partial(_dequantized, checkpoint, stored, dequantize_to)
    parameters = binding.convert(checkpoint.skeleton, read)
    path, _, attribute = binding.parameter.rpartition(".")
    # A clipping bound may be infinite.
    is_buffer = attribute in checkpoint.skeleton.get_submodule(path)._buffers
    if not (is_buffer or all(map(_is_finite, parameters.values()))):
        faults = [Fault(name, NOT_FINITE) for name in names if not _is_finite(read(name))]
        raise CheckpointError(checkpoint.folder, faults)
    return parameters


def _dequantized(
    checkpoint: PretrainedCheckpoint, stored: Mapping[str, torch.Tensor], dtype: torch.dtype, name: str
) -> torch.Tensor:
    weight = checkpoint.weights[name]
    values = weight.format.dequantize({role: stored[part] for role, part in weight.parts.items()})
    return values.to(dtype) if weight.format.kind else values


def _is_finite(values: torch.Tensor) -> bool:
    if not (values.is_floating_point() and values.numel()):
        return True
    return bool(torch.stack(values.aminmax()).isfinite().all())
