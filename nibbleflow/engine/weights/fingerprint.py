"""Decides whether a checkpoint can be reloaded into a running engine."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any

from nibbleflow.checkpoint.description import ModelDescription
from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.engine.weights.layout import Layout
from nibbleflow.engine.weights.online import FLAG
from nibbleflow.errors import RestartNeededError
from nibbleflow.formats.quantization import FP8, Awq, Nvfp4, Quantization


class Fingerprint:
    """What is fixed about the weights when an engine starts, and that a reloaded checkpoint must match."""

    def __init__(self, checkpoint: Checkpoint, layout: Layout) -> None:
        self.description = checkpoint.description  # of the last whole checkpoint
        self._layout = layout

    def require_match(self, checkpoint: Checkpoint) -> None:
        """Raise RestartNeededError, naming the differences, if the checkpoint does not match."""
        old = self._layout.description
        new = checkpoint.description
        if self._layout.online_names and not new.quantization:
            new = replace(new, quantization=old.quantization, has_packed_head=old.has_packed_head)
        differences = list(dict.fromkeys(_differences("architecture", old.architecture, new.architecture)))
        lacks_scales = self._layout.emulate_w4a4 and _scaled_kinds(old) != _scaled_kinds(new)
        if lacks_scales or _kinds(old) != _kinds(new):
            differences.append(f"its format is {new.format}, not {old.format}")
        elif _awq_group_size(old) != _awq_group_size(new):
            differences.append(f"its group_size is {_awq_group_size(new)}, not {_awq_group_size(old)}")
        elif not differences and old != new:
            if modules := old.packed_modules ^ new.packed_modules:
                differences.append(f"other modules are quantized, such as {min(modules)}")
            elif modules := _fp8_modules(old) ^ _fp8_modules(new):
                differences.append(f"other modules are in FP8, such as {min(modules)}")
        if differences:
            could_round = not new.quantization and isinstance(old.quantization, Nvfp4)
            remedy = f" With {FLAG}, an engine takes 16-bit weights." if could_round else ""
            raise RestartNeededError(
                f"{checkpoint.folder} does not fit the running engine, restart needed: "
                f"{'; '.join(differences)}.{remedy}"
            )


def _differences(name: str, old: Any, new: Any) -> Iterator[str]:
    """Name each setting in which two architectures, or two of their parts, differ."""
    if old == new:
        return
    if name == "layers":
        if len(old) != len(new):
            yield f"layers is {len(new)}, not {len(old)}"
        for old_layer, new_layer in zip(old, new, strict=False):
            yield from _differences("a layer", old_layer, new_layer)
    elif is_dataclass(old) and type(old) is type(new):
        for field in fields(old):
            yield from _differences(field.name, getattr(old, field.name), getattr(new, field.name))
    elif is_dataclass(old) and is_dataclass(new):
        yield f"a layer's {name} is {type(new).__name__}, not {type(old).__name__}"
    else:
        yield f"{name} is {new!r}, not {old!r}"


def _formats(description: ModelDescription) -> tuple[Quantization, ...]:
    return description.quantization.module_formats if description.quantization else ()


def _kinds(description: ModelDescription) -> set[str]:
    return {entry.kind for entry in _formats(description)}


def _scaled_kinds(description: ModelDescription) -> set[str]:
    """Return the kinds of weight that come with activation scales."""
    return {entry.kind for entry in _formats(description) if entry.has_input_scales}


def _fp8_modules(description: ModelDescription) -> set[str]:
    return {module for module, entry in description.module_formats.items() if entry.kind == FP8}


def _awq_group_size(description: ModelDescription) -> int | None:
    return description.quantization.group if isinstance(description.quantization, Awq) else None
