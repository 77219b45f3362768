"""Writes a base with an adapter merged into it, a tensor at a time and under the base's own tensor names."""

import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from nibbleflow.checkpoint.adapter.companions import copy_companions
from nibbleflow.checkpoint.adapter.plan import MergePlan
from nibbleflow.checkpoint.adapter.update import Update
from nibbleflow.checkpoint.description import CONFIG
from nibbleflow.checkpoint.folder import NAMED_WEIGHTS, WRAPPER_PREFIXES
from nibbleflow.checkpoint.manifest import MANIFEST, Provenance, build_manifest
from nibbleflow.checkpoint.pretrained.binding import EXPERT_NUMBER, Binding
from nibbleflow.checkpoint.pretrained.folder import DISPOSABLE, PretrainedCheckpoint, open_pretrained
from nibbleflow.checkpoint.pretrained.loading import load_weight, stored_parameter
from nibbleflow.checkpoint.verify import verify
from nibbleflow.errors import UnsupportedError
from nibbleflow.files.atomic import require_disk_space
from nibbleflow.files.writer import ShardWriter, TensorHeader, total_bytes
from nibbleflow.formats.values import DTYPES

log = logging.getLogger(__name__)
CPU = torch.device("cpu")
DEQUANTIZED = "BF16"

NamedTensors = Iterator[tuple[str, torch.Tensor]]


def write_merged(adapter: Path, base_folder: Path, plan: MergePlan, out: Path) -> None:
    """Fill the empty folder `out` with the merged model and its manifest, and verify it."""
    verify(base_folder, check_values=False)
    base = open_pretrained(base_folder)
    bindings = _bindings(base, plan)
    headers = _headers(base, plan, bindings)
    require_disk_space(out, total_bytes(headers))
    if plan.untied:
        log.warning("The adapter changes the embedding and the head differently, so they are no longer tied")
    writer = ShardWriter(out, {WRAPPER_PREFIXES.sub("", name): header for name, header in headers.items()})
    for name, values in _merged_tensors(base, plan, bindings):
        raw = values.to(DTYPES[headers[name][0]]).contiguous().view(-1).view(torch.uint8)
        writer.write({WRAPPER_PREFIXES.sub("", name): raw.numpy()})
    writer.fsync()
    config = {key: value for key, value in plan.config.items() if key != NAMED_WEIGHTS}
    (out / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    copy_companions(adapter, base_folder, out)
    (out / MANIFEST).write_bytes(build_manifest(verify(out), Provenance()).to_bytes())


def _bindings(base: PretrainedCheckpoint, plan: MergePlan) -> dict[str, Binding]:
    """Say which stored weights each tensor, or group of converted tensors, of the merged model is read from.

    The key is the first one's name. A parameter that is no longer tied gets a tensor of its own.
    """
    by_parameter = base.bindings.by_parameter
    bindings = {binding.weight_names[0]: binding for binding in by_parameter.values()}
    for name in [*plan.untied, *plan.untied.values()]:
        if name not in by_parameter and (twin := stored_parameter(base, name)):
            bindings[name] = replace(by_parameter[twin], parameter=name)
    if absent := [name for name in plan.updates if not stored_parameter(base, name)]:
        raise UnsupportedError(f"The adapter changes {absent[0]}, which its base does not store.")
    return bindings


def _headers(
    base: PretrainedCheckpoint, plan: MergePlan, bindings: Mapping[str, Binding]
) -> dict[str, TensorHeader]:
    """Give each tensor its type and shape. A quantized weight becomes a 16-bit one."""

    def stored_header(name: str) -> TensorHeader:
        weight = base.weights[name]
        return DEQUANTIZED if weight.format.kind else base.tensors[name].dtype, weight.shape

    headers: dict[str, TensorHeader] = {}
    for name, binding in bindings.items():
        if binding.converter:
            headers |= {each: stored_header(each) for each in binding.weight_names}
            continue
        dtype, shape = stored_header(binding.weight_names[0])
        replacement = plan.updates.get(binding.parameter, Update()).replacement
        if replacement is not None:  # whose vocabulary may be larger
            shape = tuple(replacement.shape)
        elif binding.transpose:
            shape = shape[::-1]
        headers[name] = (dtype, shape)
    return headers | {name: stored_header(name) for name in _carried_weights(base)}


def _carried_weights(base: PretrainedCheckpoint) -> list[str]:
    """List what transformers' model has no place for, but an engine may use, such as MTP layers."""
    return [name for name in base.bindings.unused if not DISPOSABLE.fullmatch(name)]


def _merged_tensors(
    base: PretrainedCheckpoint, plan: MergePlan, bindings: Mapping[str, Binding]
) -> NamedTensors:
    updated = {id(base.bindings.by_parameter.get(parameter)) for parameter in plan.updates}
    for name, binding in bindings.items():
        if not binding.converter:
            values = binding.convert(base.skeleton, lambda each: _read(base, each))[binding.parameter]
            yield name, plan.updates.get(binding.parameter, Update()).apply(values)
        elif id(binding) not in updated:
            yield from ((each, _read(base, each)) for each in binding.weight_names)
        elif all(EXPERT_NUMBER.fullmatch(each) for each in binding.weight_names):
            yield from _merge_experts(base, binding, plan.updates[binding.parameter])
        else:
            yield from _merge_converted(base, binding, plan.updates)
    yield from ((name, _read(base, name)) for name in _carried_weights(base))


def _merge_experts(base: PretrainedCheckpoint, binding: Binding, update: Update) -> NamedTensors:
    """Merge a stack whose experts are stored one by one, without ever holding all of them."""
    for expert, names in enumerate(zip(*binding.sources.values(), strict=True)):
        sources = {pattern: [name] for pattern, name in zip(binding.sources, names, strict=True)}
        updates = {binding.parameter: update.of_expert(expert)}
        yield from _merge_converted(base, replace(binding, sources=sources), updates, is_one_expert=True)


def _merge_converted(
    base: PretrainedCheckpoint, binding: Binding, updates: Mapping[str, Update], is_one_expert: bool = False
) -> NamedTensors:
    """Merge into weights that transformers rearranges as it loads them.

    Converting the elements' positions in place of their values shows where each one is stored.
    """
    shapes = {name: torch.Size(base.weights[name].shape) for name in binding.weight_names}
    sizes = [shape.numel() for shape in shapes.values()]
    values = torch.cat([_read(base, name).flatten() for name in shapes])
    ranges = dict(zip(shapes, torch.arange(len(values)).split(sizes), strict=True))
    converted = binding.convert(base.skeleton, lambda name: ranges[name].view(shapes[name]))
    if sum(positions.numel() for positions in converted.values()) != len(values):
        raise UnsupportedError(
            f"An adapter cannot be merged into {binding.parameter} as this base stores it."
        )
    for parameter, positions in converted.items():
        if parameter in updates:
            where = positions[0] if is_one_expert else positions
            values[where] = updates[parameter].apply(values[where])
    for name, part in zip(shapes, values.split(sizes), strict=True):
        yield name, part.view(shapes[name])


def _read(base: PretrainedCheckpoint, name: str) -> torch.Tensor:
    """Read a weight. A quantized one comes in float32, so that it is rounded only once, after the merge."""
    return load_weight(base, name, CPU, torch.float32)
