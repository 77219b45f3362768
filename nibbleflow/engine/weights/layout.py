"""Decides where each runtime tensor lies in the arena, from the configuration alone and never from values."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from nibbleflow.checkpoint.description import ModelDescription
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.weights.online import served_description
from nibbleflow.errors import UnsupportedError
from nibbleflow.formats.awq import AwqTensors
from nibbleflow.formats.fp8 import PackedFp8
from nibbleflow.formats.quantization import AWQ_WORD, BLOCK, FP8, INPUT_SCALE, Awq, Fp8, Nvfp4, Quantization
from nibbleflow.kernels.gemm.nvfp4_layout import Nvfp4Shape, Nvfp4Tensors
from nibbleflow.kernels.portability import reads_e4m3
from nibbleflow.models.parameters import Parameter
from nibbleflow.models.sharding import MLP_WIDTH_MULTIPLE, Rank

ALIGNMENT_BYTES = 256
STRIPE_BYTES = 1 << 16  # the arena is checked in stripes of this size


class Slot(NamedTuple):
    """One tensor's position in the arena."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int  # in bytes

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize


class Layout:
    """The slots of all of one rank's tensors, and the format in which each matrix is held.

    With `keep_packed`, a matrix stays quantized if all of its parts have one format. Others are in `dtype`.
    """

    def __init__(
        self,
        stored: ModelDescription,
        rank: Rank,
        dtype: torch.dtype,
        keep_packed: bool,
        options: EngineOptions,
    ) -> None:
        description = served_description(stored, options)
        self.description = description
        self.dtype = dtype
        self.emulate_w4a4 = options.emulate_w4a4
        self.rank = rank
        self.model = description.architecture
        self.parameters = self.model.parameters(rank)
        self.slots: dict[str, Slot] = {}
        self.packed: dict[str, Nvfp4Shape] = {}  # the matrices that are held in NVFP4
        self.awq_group_sizes: dict[str, int] = {}  # the matrices that are held in AWQ, with their group sizes
        self.fp8_names: set[str] = set()  # the matrices that are held in FP8
        self.dequantized_names: list[str] = []  # stored at least partly quantized, but held dequantized
        self.online_names: set[str] = set()  # the matrices that may come in 16 bits, to be rounded to NVFP4
        self._end = 0
        module_formats = description.module_formats
        if options.emulate_w4a4:
            self.parameters = list(_with_input_scales(description, self.parameters))
        for parameter in self.parameters:
            formats = _formats_of(parameter, module_formats)
            if options.quantizes_online and any(formats):
                self.online_names.add(parameter.name)
            may_stay_packed = keep_packed and len(formats) == 1 and not parameter.stays_dense
            if may_stay_packed and self._try_add_quantized(parameter, *formats):
                continue
            if any(formats):
                self.dequantized_names.append(parameter.name)
            shape = tuple(size for size in (parameter.experts, parameter.rows, parameter.columns) if size)
            slot_dtype = torch.float32 if parameter.is_float32 else dtype
            self._add_slot(parameter.name, slot_dtype, shape)
        self.size = _round_up(self._end, STRIPE_BYTES)

    def _try_add_quantized(self, parameter: Parameter, quantization: Quantization | None) -> bool:
        """Add a quantized matrix's slots if a kernel can read it as it is, and return whether one can."""
        if isinstance(quantization, Fp8) and reads_e4m3():
            self._add_fp8(parameter)
            return True
        if isinstance(quantization, Awq) and quantization.group % BLOCK == 0:  # the depth of one MMA
            group_size = quantization.group
            if self.rank.is_sharded:
                # A rank's columns may begin within a group, so it holds smaller groups with repeated scales.
                group_size = math.gcd(group_size, MLP_WIDTH_MULTIPLE)
            self._add_awq(parameter, group_size)
            return True
        # The experts' kernel writes 8 outputs at once.
        if isinstance(quantization, Nvfp4) and not (parameter.experts and parameter.rows % 8):
            self._add_nvfp4(parameter)
            return True
        return False

    def _add_fp8(self, parameter: Parameter) -> None:
        assert parameter.columns is not None
        shape = (parameter.experts or 1, parameter.rows)
        self.fp8_names.add(parameter.name)
        self._add_slot(f"{parameter.name}.codes", torch.float8_e4m3fn, (*shape, parameter.columns))
        self._add_slot(f"{parameter.name}.row_scales", torch.float32, shape)

    def _add_awq(self, parameter: Parameter, group_size: int) -> None:
        assert parameter.columns is not None
        num_matrices = parameter.experts or 1
        num_words = parameter.rows // AWQ_WORD
        num_groups = parameter.columns // group_size
        self.awq_group_sizes[parameter.name] = group_size
        self._add_slot(f"{parameter.name}.codes", torch.int32, (num_matrices, parameter.columns, num_words))
        self._add_slot(f"{parameter.name}.zeros", torch.int32, (num_matrices, num_groups, num_words))
        self._add_slot(f"{parameter.name}.scales", torch.float32, (num_matrices, num_groups, parameter.rows))

    def _add_nvfp4(self, parameter: Parameter) -> None:
        assert parameter.columns is not None
        shape = Nvfp4Shape(parameter.experts, parameter.rows, parameter.columns)
        num_matrices = shape.codes[0]
        num_parts = len(parameter.parts)
        self.packed[parameter.name] = shape
        self._add_slot(f"{parameter.name}.codes", torch.int32, shape.codes)
        self._add_slot(f"{parameter.name}.scales", torch.float8_e4m3fn, shape.scales)
        self._add_slot(f"{parameter.name}.global_scale", torch.float32, (num_matrices,))
        self._add_slot(f"{parameter.name}.relative_scales", torch.float32, (num_matrices, num_parts))
        # Each part's own global scale, from which a partial update derives the two slots above again.
        self._add_slot(f"{parameter.name}.part_scales", torch.float32, (num_matrices, num_parts))

    def _add_slot(self, name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
        slot = Slot(dtype, shape, _round_up(self._end, ALIGNMENT_BYTES))
        self.slots[name] = slot
        self._end = slot.end


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _formats_of(
    parameter: Parameter, module_formats: Mapping[str, Quantization]
) -> list[Quantization | None]:
    """List the formats in which a parameter's parts are stored, with None for 16 bits."""
    if not parameter.quantizable:
        return [None]
    formats = (module_formats.get(module) for module, _ in parameter.modules())
    return list({entry.kind if entry else None: entry for entry in formats}.values())


def _with_input_scales(description: ModelDescription, weights: list[Parameter]) -> Iterator[Parameter]:
    """Yield each parameter, and after each quantized matrix one for its activation scales."""
    if not (description.quantization and description.quantization.has_input_scales):
        raise UnsupportedError(
            f"--emulate-w4a4 needs NVFP4 with activation scales, and this checkpoint is {description.format}."
        )
    for parameter in weights:
        yield parameter
        first_format, *other_formats = _formats_of(parameter, description.module_formats)
        if other_formats:
            raise UnsupportedError(
                f"--emulate-w4a4 needs whole matrices in 4 bits, and {parameter.parts[0][0].format(0)} "
                "is multiplied as one with a module that is excluded or in another format."
            )
        if first_format and first_format.has_input_scales:
            parts = tuple((part, 1) for part, _ in parameter.parts)
            name = input_scale_name(parameter.name, first_format.kind)
            yield Parameter(name, parts, None, parameter.experts, INPUT_SCALE, is_float32=True)


def input_scale_name(matrix: str, kind: str) -> str:
    """Name the slot of the activation scales of a matrix that is stored in NVFP4 or in FP8."""
    return f"{matrix}.fp8.{INPUT_SCALE}" if kind == FP8 else f"{matrix}.{INPUT_SCALE}"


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
        """Return the views that make up a matrix held in NVFP4."""
        return Nvfp4Tensors(*(self.tensors[f"{name}.{field}"] for field in Nvfp4Tensors._fields))

    def fp8(self, name: str) -> PackedFp8:
        """Return the views that make up a matrix held in FP8."""
        return PackedFp8(self.tensors[f"{name}.codes"], self.tensors[f"{name}.row_scales"])

    def awq(self, name: str) -> AwqTensors:
        """Return the views that make up a matrix held in AWQ."""
        return AwqTensors(*(self.tensors[f"{name}.{field}"] for field in AwqTensors._fields))
