"""Converts parts of parameters into the slots of an image. Every weight reaches the arena through here."""

from typing import NamedTuple

import torch

from nibbleflow.checkpoint.stored import UNTIED_HEAD
from nibbleflow.engine.weights.layout import WeightImage
from nibbleflow.engine.weights.parts import ExpertIndex, Part, Stack, index_experts, list_experts
from nibbleflow.engine.weights.sharding import take_slices
from nibbleflow.errors import Fault, NibbleflowError
from nibbleflow.formats.awq import AwqTensors, dequantize_awq
from nibbleflow.formats.bits import NOT_FINITE
from nibbleflow.formats.fp8 import PackedFp8, dequantize_fp8
from nibbleflow.formats.nvfp4 import PackedNvfp4, dequantize
from nibbleflow.formats.quantization import AWQ_WORD, BLOCK, INPUT_SCALE, Awq, Fp8, Nvfp4
from nibbleflow.formats.values import find_unusable
from nibbleflow.kernels.fp4.rounding import amax_of, round_fused
from nibbleflow.kernels.portability import uses_portable_kernels
from nibbleflow.models.parameters import Parameter

DEQUANTIZED_ROWS = 8192


class _Check(NamedTuple):
    """A flag on the device for each of some tensors, and what a raised flag means."""

    names: list[str]
    flags: torch.Tensor
    problem: str


class ImageWriter:
    """Shards, converts and writes parameters into an image.

    It checks values as it writes them, but reads the results only when asked: each read stalls a GPU.
    """

    def __init__(self, image: WeightImage, device: torch.device) -> None:
        self._image = image
        self._layout = image.layout
        self._device = device
        self._checks: list[_Check] = []

    def write(self, parameter: Parameter, parts: list[Part]) -> None:
        """Write parts of a parameter, and leave the rest of it as it is.

        Parts that are rounded to NVFP4 here must be whole fused matrices, since those share a scale.
        """
        layout = self._layout
        if parameter.name in layout.online_names and not parts[0].is_quantized:
            rounded = self._round(parameter, parts)
            if parameter.name in layout.packed:
                self._write_nvfp4(parameter, parts, rounded)
                return
            for part, packed in zip(parts, rounded, strict=True):
                self._write_dense(parameter, part, dequantize(packed))
        elif parameter.name in layout.packed:
            self._write_nvfp4(parameter, parts, [self._read_nvfp4(part) for part in parts])
        elif parameter.name in layout.awq_group_sizes:
            self._write_awq(parameter, parts)
        elif parameter.name in layout.fp8_names:
            self._write_fp8(parameter, parts)
        else:
            for part in parts:
                self._write_dense(parameter, part, self._read_dense(parameter, part))

    def compare_with_embedding(self, tied: Stack) -> None:
        """Check that a second copy of a tied embedding and head equals the one in the image."""
        embedding = self._image.tensors["embedding"].to(self._device)
        row_slices, _ = self._layout.parameters[0].slices(0)  # the embedding comes first
        head = take_slices(tied.values, 1, row_slices)
        differs = (head.to(embedding.dtype) != embedding).any()
        self._checks.append(_Check(tied.names, differs[None], UNTIED_HEAD))

    def take_faults(self) -> list[Fault]:
        """List the tensors that have failed a check since the last call. This waits for the device."""
        checks = self._checks
        self._checks = []
        if not checks or not torch.cat([check.flags for check in checks]).any():
            return []
        return [
            Fault(name, problem)
            for names, flags, problem in checks
            for name, flag in zip(names, flags.tolist(), strict=True)
            if flag
        ]

    def _checked(self, stack: Stack) -> torch.Tensor:
        """Return a stack's values, and queue a check for unusable ones such as NaN."""
        suffix = stack.names[0].rpartition(".")[2]
        self._checks.append(_Check(stack.names, *find_unusable(suffix, stack.values)))
        return stack.values

    def _round(self, parameter: Parameter, parts: list[Part]) -> list[PackedNvfp4]:
        """Round 16-bit parts to NVFP4 before they are sharded, so that all ranks find the same scales."""
        rounded: dict[int, PackedNvfp4] = {}
        for position, first in enumerate(parts):
            if position in rounded:
                continue
            siblings = [index for index, part in enumerate(parts) if part.experts == first.experts]
            stacks = [parts[index].stacks[0] for index in siblings]
            if len(siblings) < len(parameter.parts):
                raise NibbleflowError(
                    f"{stacks[0].names[0]} shares a scale with the matrices that it is fused with, so they "
                    "must be replaced together, and for the same experts, in the same type."
                )
            weights = [stack.values.mT if parameter.transposed else stack.values for stack in stacks]
            amaxes = [amax_of(weight) for weight in weights]
            for stack, amax in zip(stacks, amaxes, strict=True):
                self._checks.append(_Check(stack.names, ~amax.isfinite(), NOT_FINITE))
            rounded.update(zip(siblings, round_fused(weights, amaxes), strict=True))
        return [rounded[position] for position in range(len(parts))]

    def _read_global_scales(self, part: Part) -> torch.Tensor:
        """Read a part's last stack, which has one scale for each expert."""
        scales = self._checked(part.stacks[-1]).view(-1)
        is_reciprocal = isinstance(part.format, Nvfp4) and part.format.tensor_names.reciprocal
        return scales.reciprocal() if is_reciprocal else scales

    def _read_nvfp4(self, part: Part) -> PackedNvfp4:
        codes, block_scales, _ = part.stacks
        return PackedNvfp4(codes.values, self._checked(block_scales), self._read_global_scales(part))

    def _read_fp8(self, part: Part) -> PackedFp8:
        codes, scales = map(self._checked, part.stacks)
        return PackedFp8(codes, scales.float().reshape(len(codes), -1).expand(codes.shape[:2]))

    def _read_awq(self, part: Part) -> AwqTensors:
        codes, zeros, scales = part.stacks
        return AwqTensors(codes.values, zeros.values, self._checked(scales))

    def _read_dense(self, parameter: Parameter, part: Part) -> torch.Tensor:
        """Return a part, dequantized if need be, as [experts, rows, columns] or as [experts, rows]."""
        if part.is_quantized and isinstance(part.format, Awq):
            return dequantize_awq(self._read_awq(part))
        if part.is_quantized and isinstance(part.format, Fp8):
            return dequantize_fp8(self._read_fp8(part))
        if part.is_quantized:
            return self._dequantize(self._read_nvfp4(part))
        if parameter.suffix == INPUT_SCALE:
            return self._read_global_scales(part)[:, None]
        values = self._checked(part.stacks[0])
        if parameter.is_zero_centred:
            return values.float() + 1
        if parameter.is_depthwise:
            return values[:, :, 0]
        return values.mT if parameter.transposed else values

    def _dequantize(self, weight: PackedNvfp4) -> torch.Tensor:
        """Dequantize some rows at a time, since a whole head in fp32 would not fit beside the KV cache."""
        num_experts, num_rows, num_bytes = weight.codes.shape
        out = weight.codes.new_empty(num_experts, num_rows, 2 * num_bytes, dtype=self._layout.dtype)
        for start in range(0, num_rows, DEQUANTIZED_ROWS):
            rows = slice(start, start + DEQUANTIZED_ROWS)
            chunk = PackedNvfp4(weight.codes[:, rows], weight.block_scales[:, rows], weight.global_scale)
            out[:, rows] = dequantize(chunk)
        return out

    def _write_awq(self, parameter: Parameter, parts: list[Part]) -> None:
        """Write a matrix that stays in AWQ, whose tensors have columns along dim 1 and rows along dim 2."""
        group_size = self._layout.awq_group_sizes[parameter.name]
        slots = self._image.awq(parameter.name)
        for part in parts:
            assert isinstance(part.format, Awq)
            repeats = part.format.group // group_size  # the arena's groups may be smaller than stored ones
            row_slices, column_slices = parameter.slices(part.part_index)
            stored = self._read_awq(part)
            # Each tensor, with the numbers of columns and of rows that one of its elements stands for.
            tensors = (
                (slots.codes, stored.codes, 1, AWQ_WORD),
                (slots.zeros, stored.zeros.repeat_interleave(repeats, 1), group_size, AWQ_WORD),
                (slots.scales, stored.scales.repeat_interleave(repeats, 1), group_size, 1),
            )
            for slot, values, columns_per_element, rows_per_element in tensors:
                local = take_slices(values, 1, column_slices, columns_per_element)
                local = take_slices(local, 2, row_slices, rows_per_element)
                rows = slice(part.rows.start // rows_per_element, part.rows.stop // rows_per_element)
                _store(slot[:, :, rows], part.experts, local)

    def _write_fp8(self, parameter: Parameter, parts: list[Part]) -> None:
        """Write a matrix that stays in FP8. Each row gets a scale, so its parts need not share one."""
        slots = self._image.fp8(parameter.name)
        for part in parts:
            stored = self._read_fp8(part)
            row_slices, _ = parameter.slices(part.part_index)
            codes = _local_shard(stored.codes.view(torch.uint8), parameter, part)
            _store(slots.codes.view(torch.uint8)[:, part.rows], part.experts, codes)
            _store(
                slots.row_scales[:, part.rows], part.experts, take_slices(stored.row_scales, 1, row_slices)
            )

    def _write_dense(self, parameter: Parameter, part: Part, values: torch.Tensor) -> None:
        slot = self._image.tensors[parameter.name]
        target = slot if parameter.experts else slot[None]
        _store(target[:, part.rows], part.experts, _local_shard(values, parameter, part))

    def _write_nvfp4(self, parameter: Parameter, parts: list[Part], weights: list[PackedNvfp4]) -> None:
        """Write a matrix that stays in NVFP4: fuse its parts, then repack them into the kernels' layout."""
        if uses_portable_kernels():
            from nibbleflow.kernels.gemm.humming_gpu import repack
        else:
            from nibbleflow.kernels.gemm.repack_gpu import repack
        experts_of_parts = [list_experts(part.experts, parameter.experts) for part in parts]
        touched = sorted(set().union(*experts_of_parts))
        experts = index_experts(touched, parameter.experts)
        position_of = {expert: position for position, expert in enumerate(touched)}
        positions = [
            index_experts([position_of[expert] for expert in part_experts], len(touched))
            for part_experts in experts_of_parts
        ]
        shape = self._layout.packed[parameter.name]
        if shape.experts:
            shape = shape._replace(experts=len(touched))
        slots = self._image.nvfp4(parameter.name)
        scales_slot = slots.scales.view(torch.uint8)
        part_scales_slot = self._image.tensors[f"{parameter.name}.part_scales"]

        codes = weights[0].codes.new_empty(len(touched), shape.rows, shape.columns // 2)
        scales = codes.new_empty(len(touched), shape.rows, shape.columns // BLOCK)
        part_scales = part_scales_slot[experts].to(self._device, non_blocking=True, copy=True)
        for part, position, weight in zip(parts, positions, weights, strict=True):
            # Eight codes to a word: a GPU copies single bytes several times slower.
            words = _as_int32(_local_shard(weight.codes, parameter, part, 2))
            codes.view(torch.int32)[position, part.rows] = words
            block_scales = weight.block_scales.view(torch.uint8)
            scales[position, part.rows] = _local_shard(block_scales, parameter, part, BLOCK)
            part_scales[position, part.part_index] = weight.global_scale
        new_codes, new_scales = repack(shape, codes, scales.view(torch.float8_e4m3fn))
        if sum(map(len, experts_of_parts)) < len(touched) * len(parameter.parts):
            # Repacking moves a mask as it does the weights, and so shows which bits the update brings.
            for mask in (codes.zero_(), scales.zero_()):
                for part, position in zip(parts, positions, strict=True):
                    mask[position, part.rows] = 0xFF
            codes_mask, scales_mask = repack(shape, codes, scales.view(torch.float8_e4m3fn))
            new_codes = _select_bits(codes_mask, new_codes, slots.codes[experts])
            new_scales = _select_bits(scales_mask, new_scales, scales_slot[experts])
        global_scale = part_scales.amax(dim=1)
        _store(slots.codes, experts, new_codes)
        _store(scales_slot, experts, new_scales.view(torch.uint8))
        _store(slots.global_scale, experts, global_scale)
        _store(slots.relative_scales, experts, part_scales / global_scale[:, None])
        _store(part_scales_slot, experts, part_scales)


def _local_shard(
    values: torch.Tensor, parameter: Parameter, part: Part, columns_per_element: int = 1
) -> torch.Tensor:
    """Return this rank's shard of a part's tensor of shape [experts, rows, columns]."""
    row_slices, column_slices = parameter.slices(part.part_index)
    return take_slices(take_slices(values, 1, row_slices), 2, column_slices, columns_per_element)


def _store(slot: torch.Tensor, experts: ExpertIndex, values: torch.Tensor) -> None:
    """Write some experts of a slot, which may be on the host while `values` are on a GPU."""
    if isinstance(experts, slice):  # straight into pinned staging, without a second copy
        slot[experts].copy_(values.to(slot.dtype))
    else:
        slot[experts] = values.to(slot.dtype).to(slot.device)


def _select_bits(mask: torch.Tensor, new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    """Take each bit from `new` where it is set in `mask`, and from `old` elsewhere."""
    mask_bits = mask.to(new.device).view(torch.uint8)
    new_bits = new.view(torch.uint8)
    old_bits = old.to(new.device).view(torch.uint8)
    return ((new_bits & mask_bits) | (old_bits & ~mask_bits)).view(new.dtype)


def _as_int32(codes: torch.Tensor) -> torch.Tensor:
    """View bytes as int32, after a copy if they are not aligned for that."""
    if codes.storage_offset() % 4:
        codes = codes.clone()
    return codes.view(torch.int32)
