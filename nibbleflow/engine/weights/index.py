"""Finds the place in the arena of a tensor that a trainer names, and checks its type and shape."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from nibbleflow.checkpoint.folder import WRAPPER_PREFIXES
from nibbleflow.checkpoint.inventory import SCALAR_SHAPES, UNUSED_SCALES
from nibbleflow.checkpoint.stacked import stacked_modules
from nibbleflow.engine.weights.layout import Layout
from nibbleflow.engine.weights.online import FLAG
from nibbleflow.formats.quantization import FLOATS, INPUT_SCALE, TENSOR_NAMES, Nvfp4, Quantization, TensorSpec
from nibbleflow.models.parameters import HEAD, Parameter

TRAINING_WRAPPERS = re.compile(r"\b_(checkpoint|fsdp)_wrapped_module\.")  # a saved model has none of these
ADAPTER_PROBLEM = "belongs to a PEFT adapter; merge that first, or save it and reload its folder"


class PlacementError(Exception):
    """A tensor has no place in the model. The message says why, and leaves out the tensor's name."""


class Place(NamedTuple):
    """Where a tensor belongs. A stack of experts fills all parts for all experts, so it has neither."""

    parameter: Parameter  # with this rank's sizes
    part_index: int | None
    expert: int | None
    spec: TensorSpec
    format: Quantization | None = None  # of its module, if that comes quantized
    role: int = 0  # its position among the format's `suffixes`
    num_roles: int = 1
    is_tied_head: bool = False  # its place is then the embedding's


class TensorIndex:
    """Knows a model's tensors under the names of its checkpoints, and under those of transformers' model."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._model = layout.model
        self._module_formats = layout.description.module_formats
        self._ignored = re.compile(f"{UNUSED_SCALES}|{self._model.names.unused}")
        self._unsharded = {parameter.name: parameter for parameter in layout.parameters}
        self._unsharded |= {parameter.name: parameter for parameter in self._model.parameters()}
        # By the name of a part, with {} for any expert's number. A module may have a weight and a bias.
        self._parts: dict[str, list[tuple[Parameter, int]]] = {}
        for parameter in layout.parameters:
            for part_index, (part, _) in enumerate(parameter.parts):
                self._parts.setdefault(part, []).append((parameter, part_index))
        self._known: dict[tuple[str, str, tuple[int, ...]], Place] = {}

    def unsharded(self, parameter: Parameter) -> Parameter:
        return self._unsharded[parameter.name]

    def locate(self, name: str, dtype: str, shape: tuple[int, ...]) -> Place | None:
        """Return a tensor's place, or None if no engine uses it. Raise PlacementError if it is wrong."""
        key = (name, dtype, shape)
        if place := self._known.get(key):  # a trainer sends the same tensors at every step
            return place
        places = self.places_of(name)
        if not places:
            return None
        place = next((place for place in places if dtype in place.spec.dtypes), None)
        if place is None:
            raise PlacementError(self._type_problem(places, dtype))
        if shape != place.spec.shape and {shape, place.spec.shape} != SCALAR_SHAPES:
            raise PlacementError(f"shape {list(shape)}, expected {list(place.spec.shape)}")
        self._known[key] = place
        return place

    def places_of(self, name: str) -> list[Place]:
        """List a place for each type that a name may have. Raise PlacementError for an unknown name."""
        name = TRAINING_WRAPPERS.sub("", WRAPPER_PREFIXES.sub("", name))
        if not name.startswith((self._model.names.optional_prefix, HEAD)):
            name = self._model.names.optional_prefix + name
        if self._model.names.as_stored(name) == f"{self._model.names.head}.weight" and self._model.tied_head:
            embeddings = self.places_of(f"{self._model.names.embedding}.weight")
            return [place._replace(is_tied_head=True) for place in embeddings]
        places = list(self._stack_places(name)) or list(
            self._module_places(self._model.names.as_stored(name))
        )
        if places or self._ignored.fullmatch(self._model.names.as_stored(name)):
            return places
        if ".lora_" in name or ".base_layer." in name:
            raise PlacementError(ADAPTER_PROBLEM)
        raise PlacementError(f"not a tensor of {self._layout.description.format} {self._model.name}")

    def _stack_places(self, name: str) -> Iterator[Place]:
        modules = stacked_modules(name)
        first_module = self._model.names.as_stored(modules[0]) if modules else None
        if first_module not in self._parts:
            return
        parameter, _ = self._parts[first_module][0]
        whole = self.unsharded(parameter)
        is_packed = any(module in self._module_formats for module, _ in whole.modules())
        if is_packed and parameter.name not in self._layout.online_names:
            raise PlacementError(f"a stack of 16-bit experts, but the engine holds them packed; see {FLAG}")
        yield Place(
            parameter, None, None, TensorSpec(FLOATS, (whole.experts, whole.rows, whole.columns or 0))
        )

    def _module_places(self, name: str) -> Iterator[Place]:
        module, _, suffix = name.rpartition(".")
        part, expert = _split_expert(module)
        module_format = self._module_formats.get(module)
        for parameter, part_index in self._parts.get(part, ()):
            if expert >= (parameter.experts or 1) or "{" in module:
                continue
            whole = self.unsharded(parameter)
            _, rows = whole.parts[part_index]
            shape = (rows,) if whole.columns is None else (rows, whole.columns)
            spec = TensorSpec(FLOATS, parameter.stored_shape(shape))
            place = Place(parameter, part_index, expert, spec)
            if module_format and parameter.suffix == INPUT_SCALE:
                for form in _dialects(module_format):
                    if suffix == (form.tensor_names.input_scale if isinstance(form, Nvfp4) else INPUT_SCALE):
                        yield place._replace(spec=TensorSpec(FLOATS, ()), format=form)
            elif module_format and parameter.quantizable:
                if suffix == parameter.suffix and parameter.name in self._layout.online_names:
                    yield place
                for form in _dialects(module_format):
                    if suffix in form.suffixes:
                        yield place._replace(
                            spec=form.tensor_specs(*shape)[suffix],
                            format=form,
                            role=form.suffixes.index(suffix),
                            num_roles=len(form.suffixes),
                        )
            elif suffix == parameter.suffix:
                yield place

    def _type_problem(self, places: list[Place], dtype: str) -> str:
        dtypes = dict.fromkeys(each for place in places for each in place.spec.dtypes)
        problem = f"type {dtype}, expected {' or '.join(dtypes)}"
        if dtype in FLOATS and isinstance(places[0].format, Nvfp4) and places[0].role == 0:
            return f"{problem}; only with {FLAG} does an NVFP4 engine take 16-bit weights"
        return problem


def _split_expert(module: str) -> tuple[str, int]:
    """Return a module's name with {} for its expert's number, and that number, which is 0 if it has none."""
    match = re.fullmatch(r"(.*\.experts\.)(0|[1-9][0-9]{0,5})(\.\w+)", module)
    return (f"{match[1]}{{}}{match[3]}", int(match[2])) if match else (module, 0)


@cache
def _dialects(module_format: Quantization) -> list[Quantization]:
    """List the forms in which a module may come. NVFP4 has two sets of tensor names."""
    if isinstance(module_format, Nvfp4):
        return [replace(module_format, dialect=dialect) for dialect in TENSOR_NAMES]
    return [module_format]
