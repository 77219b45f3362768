"""Matches a checkpoint's weights with a model's parameters, by transformers' own rules of conversion."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from nibbleflow.checkpoint.folder import WRAPPER_PREFIXES
from nibbleflow.checkpoint.pretrained.skeleton import Model, is_stacked_experts, is_transposed
from nibbleflow.errors import Fault
from nibbleflow.formats.weight_formats import StoredWeight

EXPERT_NUMBER = re.compile(r"(.*\.experts\.)(\d+)(\..*)")


@dataclass
class Binding:
    """Stored weights that together give one of the model's parameters or, rarely, several."""

    parameter: str
    converter: WeightConverter | None = None  # None where one weight is the parameter as it is
    sources: dict[str, list[str]] = field(default_factory=dict)  # weights' names, by the pattern they match
    transpose: bool = False  # a quantized matrix is [outputs, inputs] even where its module's is not

    @property
    def weight_names(self) -> list[str]:
        """The names of all of its stored weights."""
        return [name for names in self.sources.values() for name in names]

    def convert(self, model: Model, read: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return the parameters' values, given a way to read a stored weight's."""
        if self.converter is None:
            values = read(self.weight_names[0])
            return {self.parameter: values.T if self.transpose else values}
        converter = copy.deepcopy(self.converter)
        for pattern, names in self.sources.items():
            for name in names:
                converter.add_tensor(self.parameter, name, pattern, lambda name=name: read(name))
        converted = converter.convert(self.parameter, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


@dataclass
class Bindings:
    """How a whole checkpoint fits a model."""

    by_parameter: dict[str, Binding] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)  # weights that no parameter takes
    faults: list[Fault] = field(default_factory=list)
    damaged: set[str] = field(default_factory=set)  # parameters that those faults concern


def bind_weights(model: Model, weights: Mapping[str, StoredWeight]) -> Bindings:
    """Find each parameter's weights, and check their shapes by converting them on the meta device."""
    expected = model.state_dict()
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    converters += _expert_stackers(model)
    converter_of = {
        pattern: converter for converter in reversed(converters) for pattern in converter.source_patterns
    }

    result = Bindings()
    bindings: dict[str, Binding] = {}
    for name in sorted(weights, key=dot_natural_key):
        key = WRAPPER_PREFIXES.sub("", name)
        parameter, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        if parameter not in expected:
            parameter, pattern = rename_source_key(key, [], [], model.base_model_prefix, expected)
        if parameter not in expected:
            result.unused.append(name)
            continue
        converter = converter_of[pattern] if pattern else None
        binding = bindings.setdefault(parameter, Binding(parameter, converter))
        if binding.sources and (converter is None or converter is not binding.converter):
            result.faults.append(Fault(name, f"holds the same weights as {binding.weight_names[0]}"))
            continue
        binding.sources.setdefault(pattern or name, []).append(name)
        if converter is None and weights[name].format.kind and len(weights[name].shape) == 2:
            binding.transpose = is_transposed(model.get_submodule(parameter.rpartition(".")[0]))

    for binding in bindings.values():
        shapes, faults = _check(binding, model, weights, expected)
        result.faults += faults
        if faults:
            result.damaged.add(binding.parameter)
        result.by_parameter |= dict.fromkeys(shapes, binding)
    return result


def _expert_stackers(model: Model) -> list[WeightConverter]:
    """Add what transformers lacks for some families: quantizers store every family's experts one by one."""
    experts = next((module for module in model.modules() if is_stacked_experts(module)), None)
    if experts is None:
        return []
    transpose = [Transpose(1, 2)] if is_transposed(experts) else []
    first_parts = (
        {"gate_up_proj": ["gate_proj", "up_proj"]}
        if hasattr(experts, "gate_up_proj")
        else {"up_proj": ["up_proj"]}
    )
    stackers = []
    for parameter, parts in (first_parts | {"down_proj": ["down_proj"]}).items():
        concatenate = [Concatenate(dim=1)] if len(parts) > 1 else []
        patterns = [f".experts.*.{part}.weight" for part in parts]
        operations = [MergeModulelist(dim=0), *concatenate, *transpose]
        stackers.append(WeightConverter(patterns, f".experts.{parameter}", operations))
    return stackers


def _check(
    binding: Binding, model: Model, weights: Mapping[str, StoredWeight], expected: Mapping[str, torch.Tensor]
) -> tuple[list[str], list[Fault]]:
    """Return the parameters that a binding fills, and what is wrong with it."""
    if faults := list(_expert_faults(binding, weights, expected[binding.parameter])):
        return [], faults
    subject = binding.weight_names[0]
    try:
        converted = binding.convert(model, lambda name: torch.empty(weights[name].shape, device="meta"))
    except (RuntimeError, ValueError, IndexError) as error:
        return [], [Fault(subject, f"cannot be made into {binding.parameter} ({error})")]
    for name, value in converted.items():
        if name in expected and value.shape != expected[name].shape:
            made = f" as {name}" if binding.converter else ""
            faults.append(
                Fault(subject, f"shape {list(value.shape)}{made}, expected {list(expected[name].shape)}")
            )
    return [name for name in converted if name in expected], faults


def _expert_faults(
    binding: Binding, weights: Mapping[str, StoredWeight], stack: torch.Tensor
) -> Iterator[Fault]:
    """Name each absent or surplus expert. Stacking alone would take any of them in their place."""
    for names in binding.sources.values():
        match = EXPERT_NUMBER.fullmatch(names[0]) if binding.converter else None
        if not match:
            continue
        wanted = {f"{match[1]}{expert}{match[3]}" for expert in range(len(stack))}
        yield from (Fault(name, "missing") for name in sorted(wanted.difference(names)))
        yield from (
            Fault(name, f"the model has only {len(stack)} experts") for name in names if name not in wanted
        )
        for name in names:
            if weights[name].shape != weights[names[0]].shape:
                yield Fault(
                    name,
                    f"shape {list(weights[name].shape)}, but {names[0]} has {list(weights[names[0]].shape)}",
                )
