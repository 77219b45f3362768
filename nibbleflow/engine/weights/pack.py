"""Turns a checkpoint into an image of the arena. Start-up and reload both load through here."""

from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial

import torch

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.checkpoint.manifest import Manifest, hash_mismatch, manifest_faults, read_manifest
from nibbleflow.checkpoint.stored import UNTIED_HEAD
from nibbleflow.engine.stall import unless_stalled
from nibbleflow.engine.weights.layout import Layout, WeightImage
from nibbleflow.engine.weights.plan import LoadUnit, StoredPart, TensorStack, plan_units
from nibbleflow.engine.weights.reader import BlockReader, CheckpointFiles
from nibbleflow.engine.weights.sharding import take_slices
from nibbleflow.engine.weights.unfilled import require_filled, require_meant
from nibbleflow.errors import CheckpointError, Fault
from nibbleflow.files.hashing import weight_version
from nibbleflow.formats.awq import AwqTensors, dequantize_awq
from nibbleflow.formats.fp8 import PackedFp8, dequantize_fp8
from nibbleflow.formats.nvfp4 import PackedNvfp4, dequantize
from nibbleflow.formats.quantization import AWQ_WORD, BLOCK, INPUT_SCALE, Awq, Fp8, Nvfp4
from nibbleflow.formats.values import find_unusable
from nibbleflow.models.parameters import Parameter


class Packer:
    """The weight loader: it reads, verifies, shards and converts a checkpoint in one pass over its bytes."""

    def __init__(
        self, layout: Layout, device: torch.device, launch_lock: AbstractContextManager[object]
    ) -> None:
        self._launch_lock = launch_lock
        self._layout = layout
        self._device = device
        self._reader = BlockReader(device, layout.size)
        # The last plan for a whole checkpoint and the last for a partial one, each with what it was made for.
        self._plans: dict[bool, tuple[object, list[LoadUnit]]] = {}

    def pack(self, checkpoint: Checkpoint, image: WeightImage) -> str:
        """Write a checkpoint into `image`, and return its weight version.

        After an exception, `image` is of no use.
        """
        units = self._plan(checkpoint)
        writer = _ImageWriter(image, self._device, checkpoint)
        manifest, files = unless_stalled(checkpoint.folder, partial(_open_files, checkpoint))
        with files:
            with closing(self._reader.stream(files, [unit.blocks for unit in units])) as stream:
                for unit, raw in zip(units, stream, strict=True):
                    with self._launch_lock:
                        writer.write(unit, raw)
            digests, file_faults = unless_stalled(
                checkpoint.folder, partial(_check_files, checkpoint, manifest, files)
            )
        if faults := writer.faults() + file_faults:
            raise CheckpointError(checkpoint.folder, faults)
        return weight_version(digests)

    def _plan(self, checkpoint: Checkpoint) -> list[LoadUnit]:
        """Plan the load, or reuse the last plan if the headers and the description are the same."""
        key = (checkpoint.shards, checkpoint.description)
        cached_key, units = self._plans.get(checkpoint.partial, (None, []))
        if cached_key != key:
            units = plan_units(checkpoint, self._layout, self._device)
            self._plans[checkpoint.partial] = (key, units)
        return units


def _open_files(checkpoint: Checkpoint) -> tuple[Manifest | None, CheckpointFiles]:
    """Read the manifest and open the shards. Without a manifest's hashes, they must look finished."""
    manifest = read_manifest(checkpoint.folder)
    with ExitStack() as stack:
        files = stack.enter_context(CheckpointFiles(checkpoint))
        if not manifest:
            require_filled(checkpoint, files.fds, probe_large_shards=False)
        stack.pop_all()
    return manifest, files


def _check_files(
    checkpoint: Checkpoint, manifest: Manifest | None, files: CheckpointFiles
) -> tuple[dict[str, str], list[Fault]]:
    """Return the digests of the shards, which have been read, and how the files differ from the manifest."""
    digests = files.digests()
    if not manifest:
        require_meant(checkpoint, files.fds, files.zero_blocks())
        return digests, []
    faults = [
        hash_mismatch(name)
        for name, digest in digests.items()
        if name not in manifest.files or manifest.files[name].xxh3 != digest
    ]
    unread_files = {name: manifest.files[name] for name in manifest.files.keys() - digests.keys()}
    return digests, faults + manifest_faults(checkpoint.folder, unread_files)


class _ImageWriter:
    """The conversion of raw bytes into an image's slots.

    It checks values as it writes them, but reads the results only at the end: each read stalls a GPU.
    """

    def __init__(self, image: WeightImage, device: torch.device, checkpoint: Checkpoint) -> None:
        self._image = image
        self._device = device
        self._is_partial = checkpoint.partial
        # Each check is a list of tensor names, a flag for each on the device, and what a raised flag means.
        self._checks: list[tuple[list[str], torch.Tensor, str]] = []

    def write(self, unit: LoadUnit, raw: torch.Tensor) -> None:
        """Write a unit's parameters. `raw` holds the unit's blocks end to end, as uint8."""
        for parameter, parts in unit.parameters:
            if parameter.name in self._image.layout.packed:
                self._write_nvfp4(parameter, parts, raw)
            elif parameter.name in self._image.layout.awq_group_sizes:
                self._write_awq(parameter, parts, raw)
            elif parameter.name in self._image.layout.fp8_names:
                self._write_fp8(parameter, parts, raw)
            else:
                self._write_dense(parameter, parts, raw)
        if unit.tied_head:
            embedding = self._image.tensors["embedding"].to(self._device)
            head = take_slices(unit.tied_head.gather(raw), 1, self._image.layout.shard.vocabulary_slices)
            differs = (head.to(embedding.dtype) != embedding).any()
            self._checks.append((unit.tied_head.names, differs[None], UNTIED_HEAD))

    def faults(self) -> list[Fault]:
        """List the tensors that failed a check. This waits for the device."""
        if not torch.cat([flags for _, flags, _ in self._checks]).any():
            return []
        return [
            Fault(name, problem)
            for names, flags, problem in self._checks
            for name, flag in zip(names, flags.tolist(), strict=True)
            if flag
        ]

    def _gather_and_check(self, stack: TensorStack, raw: torch.Tensor) -> torch.Tensor:
        """Gather a stack's tensors, and queue a check for unusable values such as NaN."""
        values = stack.gather(raw)
        suffix = stack.names[0].rpartition(".")[2]
        flags, problem = find_unusable(suffix, values)
        self._checks.append((stack.names, flags, problem))
        return values

    def _gather_global_scales(self, part: StoredPart, raw: torch.Tensor) -> torch.Tensor:
        """Gather a part's last stack, which has one scale for each expert."""
        scales = self._gather_and_check(part.stacks[-1], raw).view(-1)
        is_reciprocal = isinstance(part.format, Nvfp4) and part.format.tensor_names.reciprocal
        return scales.reciprocal() if is_reciprocal else scales

    def _gather_nvfp4(self, part: StoredPart, raw: torch.Tensor) -> PackedNvfp4:
        codes, block_scales, _ = part.stacks
        return PackedNvfp4(
            codes.gather(raw),
            self._gather_and_check(block_scales, raw),
            self._gather_global_scales(part, raw),
        )

    def _gather_fp8(self, part: StoredPart, raw: torch.Tensor) -> PackedFp8:
        codes, scales = (self._gather_and_check(stack, raw) for stack in part.stacks)
        return PackedFp8(codes, scales.float().reshape(len(codes), -1).expand(codes.shape[:2]))

    def _gather_awq(self, part: StoredPart, raw: torch.Tensor) -> AwqTensors:
        codes, zeros, scales = part.stacks
        return AwqTensors(codes.gather(raw), zeros.gather(raw), self._gather_and_check(scales, raw))

    def _gather_dense(self, parameter: Parameter, part: StoredPart, raw: torch.Tensor) -> torch.Tensor:
        """Return a part, dequantized if need be, as [experts, rows, columns] or as [experts, rows]."""
        is_quantized = len(part.stacks) > 1
        if is_quantized and isinstance(part.format, Awq):
            return dequantize_awq(self._gather_awq(part, raw))
        if is_quantized and isinstance(part.format, Fp8):
            return dequantize_fp8(self._gather_fp8(part, raw))
        if is_quantized:
            return dequantize(self._gather_nvfp4(part, raw))
        if parameter.suffix == INPUT_SCALE:
            return self._gather_global_scales(part, raw)[:, None]
        values = self._gather_and_check(part.stacks[0], raw)
        return values.mT if parameter.transposed else values

    def _write_awq(self, parameter: Parameter, parts: list[StoredPart], raw: torch.Tensor) -> None:
        """Write a matrix that stays in AWQ, whose tensors have columns along dim 1 and rows along dim 2."""
        group_size = self._image.layout.awq_group_sizes[parameter.name]
        slots = self._image.awq(parameter.name)
        for part in parts:
            assert isinstance(part.format, Awq)
            repeats = part.format.group // group_size  # the arena's groups may be smaller than stored ones
            stored = self._gather_awq(part, raw)
            # Each tensor, with the numbers of columns and of rows that one of its elements stands for.
            tensors = (
                (slots.codes, stored.codes, 1, AWQ_WORD),
                (slots.zeros, stored.zeros.repeat_interleave(repeats, 1), group_size, AWQ_WORD),
                (slots.scales, stored.scales.repeat_interleave(repeats, 1), group_size, 1),
            )
            for slot, values, columns_per_element, rows_per_element in tensors:
                local = take_slices(values, 1, part.column_slices, columns_per_element)
                local = take_slices(local, 2, part.row_slices, rows_per_element)
                rows = slice(part.rows.start // rows_per_element, part.rows.stop // rows_per_element)
                slot[part.experts, :, rows] = local.to(slot.dtype).to(slot.device)

    def _write_fp8(self, parameter: Parameter, parts: list[StoredPart], raw: torch.Tensor) -> None:
        """Write a matrix that stays in FP8. Each row gets a scale, so its parts need not share one."""
        slots = self._image.fp8(parameter.name)
        for part in parts:
            stored = self._gather_fp8(part, raw)
            codes = _local_shard(stored.codes.view(torch.uint8), part)
            row_scales = take_slices(stored.row_scales, 1, part.row_slices)
            slots.codes.view(torch.uint8)[part.experts, part.rows] = codes.to(slots.codes.device)
            slots.row_scales[part.experts, part.rows] = row_scales.to(slots.row_scales.device)

    def _write_dense(self, parameter: Parameter, parts: list[StoredPart], raw: torch.Tensor) -> None:
        slot = self._image.tensors[parameter.name]
        target = slot if parameter.experts else slot[None]
        for part in parts:
            values = _local_shard(self._gather_dense(parameter, part, raw), part)
            if isinstance(part.experts, slice):  # straight into pinned staging, without a second copy
                target[part.experts, part.rows].copy_(values.to(slot.dtype))
            else:
                target[part.experts, part.rows] = values.to(slot.dtype).to(slot.device)

    def _write_nvfp4(self, parameter: Parameter, parts: list[StoredPart], raw: torch.Tensor) -> None:
        """Write a matrix that stays in NVFP4: fuse its parts, then repack them into the kernels' layout."""
        from nibbleflow.kernels.gemm.humming_gpu import repack

        shape = self._image.layout.packed[parameter.name]
        slots = self._image.nvfp4(parameter.name)
        part_scales_slot = self._image.tensors[f"{parameter.name}.part_scales"]
        codes = raw.new_empty(shape.experts or 1, shape.rows, shape.columns // 2)
        scales = raw.new_empty(shape.experts or 1, shape.rows, shape.columns // BLOCK)
        part_scales = part_scales_slot.to(self._device, non_blocking=True, copy=True)
        for part in parts:
            stored = self._gather_nvfp4(part, raw)
            # Eight codes to a word: a GPU copies single bytes several times slower.
            codes.view(torch.int32)[part.experts, part.rows] = _as_int32(_local_shard(stored.codes, part, 2))
            scales[part.experts, part.rows] = _local_shard(stored.block_scales.view(torch.uint8), part, BLOCK)
            part_scales[part.experts, part.part_index] = stored.global_scale
        new_codes, new_scales = repack(shape, codes, scales.view(torch.float8_e4m3fn))
        if self._is_partial:
            # Repacking only moves bits, so a repacked mask says which of them the update brings.
            for mask in (codes.zero_(), scales.zero_()):
                for part in parts:
                    mask[part.experts, part.rows] = 0xFF
            codes_mask, scales_mask = repack(shape, codes, scales.view(torch.float8_e4m3fn))
            new_codes = _select_bits(codes_mask, new_codes, slots.codes)
            new_scales = _select_bits(scales_mask, new_scales, slots.scales)
        global_scale = part_scales.amax(dim=1)
        relative_scales = part_scales / global_scale[:, None]
        slots.codes.copy_(new_codes, non_blocking=True)
        slots.scales.copy_(new_scales, non_blocking=True)
        slots.global_scale.copy_(global_scale, non_blocking=True)
        slots.relative_scales.copy_(relative_scales, non_blocking=True)
        part_scales_slot.copy_(part_scales, non_blocking=True)


def _local_shard(values: torch.Tensor, part: StoredPart, columns_per_element: int = 1) -> torch.Tensor:
    """Return this rank's shard of a tensor of shape [experts, rows, columns]."""
    local_rows = take_slices(values, 1, part.row_slices)
    return take_slices(local_rows, 2, part.column_slices, columns_per_element)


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
