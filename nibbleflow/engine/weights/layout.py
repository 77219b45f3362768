"""Where each runtime tensor lies in the arena. This depends on the configuration alone, never on values."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from nibbleflow.checkpoint.description import Description
from nibbleflow.engine.weights.sharding import WIDTH_STEP, ModelShard
from nibbleflow.errors import UnsupportedError
from nibbleflow.formats.awq import AwqTensors
from nibbleflow.formats.quantization import AWQ_WORD, BLOCK, INPUT_SCALE, Awq, Nvfp4, Quantization
from nibbleflow.kernels.gemm.nvfp4_layout import Nvfp4Shape, Nvfp4Tensors
from nibbleflow.models.parameters import Parameter, parameters

ALIGNMENT = 256
STRIPE = 1 << 16  # the arena is checked in stripes of this many bytes


class Slot(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize


class Layout:
    def __init__(
        self,
        description: Description,
        shard: ModelShard,
        dtype: torch.dtype,
        keep_packed: bool,
        rounds_inputs: bool,
    ) -> None:
        """With `keep_packed`, a matrix stays in 4 bits if all of its parts are stored so."""
        self.dtype = dtype
        self.rounds_inputs = rounds_inputs
        self.shard = shard
        self.parameters = parameters(shard.model)
        self.slots: dict[str, Slot] = {}
        self.packed: dict[str, Nvfp4Shape] = {}
        self.awq_groups: dict[str, int] = {}
        self.widened: list[str] = []  # stored at least partly in 4 bits, but held unpacked
        self._end = 0
        stored_packed = description.packed_modules
        if rounds_inputs:
            self.parameters = list(_with_input_scales(description, self.parameters))
        for parameter in self.parameters:
            flags = {parameter.quantizable and module in stored_packed for module, _ in parameter.modules()}
            if keep_packed and flags == {True} and self._add_if_packable(parameter, description.quantization):
                continue
            if True in flags:
                self.widened.append(parameter.name)
            shape = (parameter.experts, parameter.rows, parameter.columns)
            kind = torch.float32 if parameter.suffix == INPUT_SCALE else dtype
            self._add(parameter.name, kind, tuple(size for size in shape if size))
        self.size = -(-self._end // STRIPE) * STRIPE

    def _add_if_packable(self, parameter: Parameter, quantization: Quantization | None) -> bool:
        if isinstance(quantization, Awq) and quantization.group % BLOCK == 0:  # the depth of one MMA
            # A rank's columns may begin within a group, so it holds each scale once for every smaller step.
            self._add_awq(parameter, math.gcd(quantization.group, WIDTH_STEP * self.shard.is_sharded))
            return True
        if isinstance(quantization, Nvfp4) and not (parameter.experts and parameter.rows % 8):
            self._add_packed(parameter)  # the experts' kernel writes 8 outputs at once
            return True
        return False

    def _add_awq(self, parameter: Parameter, group: int) -> None:
        assert parameter.columns is not None
        count = parameter.experts or 1
        words = parameter.rows // AWQ_WORD
        groups = parameter.columns // group
        self.awq_groups[parameter.name] = group
        self._add(f"{parameter.name}.codes", torch.int32, (count, parameter.columns, words))
        self._add(f"{parameter.name}.zeros", torch.int32, (count, groups, words))
        self._add(f"{parameter.name}.scales", torch.float32, (count, groups, parameter.rows))

    def _add_packed(self, parameter: Parameter) -> None:
        assert parameter.columns is not None
        shape = self.packed[parameter.name] = Nvfp4Shape(parameter.experts, parameter.rows, parameter.columns)
        self._add(f"{parameter.name}.codes", torch.int32, shape.codes)
        self._add(f"{parameter.name}.scales", torch.float8_e4m3fn, shape.scales)
        self._add(f"{parameter.name}.global_scale", torch.float32, shape.codes[:1])
        for field in (
            "relative_scales",
            "part_scales",
        ):  # a partial update derives the relative_scales from the latter again
            self._add(f"{parameter.name}.{field}", torch.float32, (shape.codes[0], len(parameter.parts)))

    def _add(self, name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
        self.slots[name] = slot = Slot(dtype, shape, -(-self._end // ALIGNMENT) * ALIGNMENT)
        self._end = slot.end


def _with_input_scales(description: Description, every: list[Parameter]) -> Iterator[Parameter]:
    if not (description.quantization and description.quantization.has_input_scales):
        raise UnsupportedError(
            f"--emulate-w4a4 needs NVFP4 with activation scales, and this checkpoint is {description.format}."
        )
    for parameter in every:
        yield parameter
        packed = {module: module in description.packed_modules for module, _ in parameter.modules()}
        if not (parameter.quantizable and any(packed.values())):
            continue
        if not all(packed.values()):
            raise UnsupportedError(
                f"--emulate-w4a4 needs whole matrices in 4 bits, and {min(packed, key=packed.__getitem__)} "
                "is excluded from a group that is multiplied as one."
            )
        parts = tuple((part, 1) for part, _ in parameter.parts)
        yield Parameter(f"{parameter.name}.{INPUT_SCALE}", parts, None, parameter.experts, INPUT_SCALE)


class WeightImage:
    """A flat buffer seen through a layout: the live arena, or the staging area."""

    def __init__(self, layout: Layout, buffer: torch.Tensor) -> None:
        self.layout = layout
        self.buffer = buffer
        self.tensors = {
            name: buffer[slot.offset : slot.end].view(slot.dtype).view(slot.shape)
            for name, slot in layout.slots.items()
        }

    def nvfp4(self, name: str) -> Nvfp4Tensors:
        return Nvfp4Tensors(*(self.tensors[f"{name}.{field}"] for field in Nvfp4Tensors._fields))

    def awq(self, name: str) -> AwqTensors:
        return AwqTensors(*(self.tensors[f"{name}.{field}"] for field in AwqTensors._fields))
