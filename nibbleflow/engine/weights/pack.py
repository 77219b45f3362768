"""Turns a checkpoint into an image of the arena. Start-up and reload both load through here."""

from contextlib import AbstractContextManager, closing

import torch

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.checkpoint.manifest import hash_mismatch, manifest_faults, read_manifest
from nibbleflow.checkpoint.stored import UNTIED_HEAD
from nibbleflow.engine.weights.layout import Layout, WeightImage
from nibbleflow.engine.weights.plan import Stack, StoredPart, Unit, plan_units
from nibbleflow.engine.weights.reader import OpenShards, Reader
from nibbleflow.engine.weights.sharding import take_slices
from nibbleflow.errors import CheckpointError, Fault
from nibbleflow.files.hashing import weight_version
from nibbleflow.formats.awq import AwqTensors, dequantize_awq
from nibbleflow.formats.nvfp4 import Packed, dequantize
from nibbleflow.formats.quantization import AWQ_WORD, BLOCK, INPUT_SCALE, Awq, Nvfp4
from nibbleflow.formats.values import find_unusable
from nibbleflow.models.parameters import Parameter


class Packer:
    def __init__(self, layout: Layout, device: torch.device, turn: AbstractContextManager[object]) -> None:
        self._turn = turn
        self._layout = layout
        self._device = device
        self._reader = Reader(device, layout.size)
        self._plans: dict[bool, tuple[object, list[Unit]]] = {}  # the last whole one and the last partial one

    def pack(self, checkpoint: Checkpoint, image: WeightImage) -> str:
        """Returns the identity of the checkpoint's weights. After an exception, `image` is of no use."""
        planned, units = self._plans.get(checkpoint.partial, (None, []))
        if planned != (checkpoint.shards, checkpoint.description):
            units = plan_units(checkpoint, self._layout, self._device)
            self._plans[checkpoint.partial] = ((checkpoint.shards, checkpoint.description), units)
        manifest = read_manifest(checkpoint.folder)
        writer = _Writer(image, self._device, checkpoint)
        with OpenShards(checkpoint) as shards:
            with closing(self._reader.stream(shards, [unit.blocks for unit in units])) as stream:
                for unit, raw in zip(units, stream, strict=True):
                    with self._turn:
                        writer.write(unit, raw)
            digests = shards.digests()
        faults = writer.faults()
        if manifest:
            files = manifest.files
            faults += [
                hash_mismatch(n) for n, digest in digests.items() if n not in files or files[n].xxh3 != digest
            ]
            faults += manifest_faults(checkpoint.folder, {n: files[n] for n in files.keys() - digests.keys()})
        if faults:
            raise CheckpointError(checkpoint.folder, faults)
        return weight_version(digests)


class _Writer:
    """Checks values as it writes them, but reads the verdicts only at the end: each read stalls a GPU."""

    def __init__(self, image: WeightImage, device: torch.device, checkpoint: Checkpoint) -> None:
        self._image = image
        self._device = device
        self._partial = checkpoint.partial
        self._format = quantization = checkpoint.description.quantization
        self._reciprocal = isinstance(quantization, Nvfp4) and quantization.tensor_names.reciprocal
        self._checks: list[tuple[list[str], torch.Tensor, str]] = []

    def write(self, unit: Unit, raw: torch.Tensor) -> None:
        for parameter, sources in unit.sources:
            if parameter.name in self._image.layout.packed:
                self._write_packed(parameter, sources, raw)
            elif parameter.name in self._image.layout.awq_groups:
                self._write_awq(parameter, sources, raw)
            else:
                self._write_dense(parameter, sources, raw)
        if unit.tied_head:
            embedding = self._image.tensors["embedding"].to(self._device)
            head = take_slices(unit.tied_head.collect(raw), 1, self._image.layout.shard.vocabulary_slices)
            differs = (head.to(embedding.dtype) != embedding).any()
            self._checks.append((unit.tied_head.names, differs[None], UNTIED_HEAD))

    def faults(self) -> list[Fault]:
        if not torch.cat([flags for _, flags, _ in self._checks]).any():
            return []
        return [
            Fault(name, problem)
            for names, flags, problem in self._checks
            for name, flag in zip(names, flags.tolist(), strict=True)
            if flag
        ]

    def _checked(self, stack: Stack, raw: torch.Tensor) -> torch.Tensor:
        values = stack.collect(raw)
        self._checks.append((stack.names, *find_unusable(stack.names[0].rpartition(".")[2], values)))
        return values

    def _global_scales(self, stack: Stack, raw: torch.Tensor) -> torch.Tensor:
        scales = self._checked(stack, raw).view(-1)
        return scales.reciprocal() if self._reciprocal else scales

    def _nvfp4(self, source: StoredPart, raw: torch.Tensor) -> Packed:
        codes, block_scales, global_scale = source.stacks
        return Packed(
            codes.collect(raw), self._checked(block_scales, raw), self._global_scales(global_scale, raw)
        )

    def _awq(self, source: StoredPart, raw: torch.Tensor) -> AwqTensors:
        codes, zeros, scales = source.stacks
        return AwqTensors(codes.collect(raw), zeros.collect(raw), self._checked(scales, raw))

    def _unpacked(self, parameter: Parameter, source: StoredPart, raw: torch.Tensor) -> torch.Tensor:
        if len(source.stacks) > 1 and isinstance(self._format, Awq):
            return dequantize_awq(self._awq(source, raw))
        if len(source.stacks) > 1:
            return dequantize(self._nvfp4(source, raw))
        if parameter.suffix == INPUT_SCALE:
            return self._global_scales(source.stacks[0], raw)[:, None]
        values = self._checked(source.stacks[0], raw)
        return values.mT if parameter.transposed else values

    def _write_awq(self, parameter: Parameter, sources: list[StoredPart], raw: torch.Tensor) -> None:
        assert isinstance(self._format, Awq)
        group = self._image.layout.awq_groups[parameter.name]
        slots = self._image.awq(parameter.name)
        for source in sources:
            codes, *grouped = self._awq(source, raw)
            stored = [
                codes,
                *(values.repeat_interleave(self._format.group // group, 1) for values in grouped),
            ]
            steps = ((1, AWQ_WORD), (group, AWQ_WORD), (group, 1))
            for slot, values, (columns_each, rows_each) in zip(slots, stored, steps, strict=True):
                own = take_slices(
                    take_slices(values, 1, source.column_slices, columns_each),
                    2,
                    source.row_slices,
                    rows_each,
                )
                rows = slice(source.rows.start // rows_each, source.rows.stop // rows_each)
                slot[source.experts, :, rows] = own.to(slot.dtype).to(slot.device)

    def _write_dense(self, parameter: Parameter, sources: list[StoredPart], raw: torch.Tensor) -> None:
        slot = self._image.tensors[parameter.name]
        target = slot if parameter.experts else slot[None]
        for source in sources:
            values = _own(self._unpacked(parameter, source, raw), source)
            if isinstance(source.experts, slice):  # straight into pinned staging, without a second copy
                target[source.experts, source.rows].copy_(values.to(slot.dtype))
            else:
                target[source.experts, source.rows] = values.to(slot.dtype).to(slot.device)

    def _write_packed(self, parameter: Parameter, sources: list[StoredPart], raw: torch.Tensor) -> None:
        from nibbleflow.kernels.gemm.humming_gpu import repack

        shape = self._image.layout.packed[parameter.name]
        slots = [*self._image.nvfp4(parameter.name), self._image.tensors[f"{parameter.name}.part_scales"]]
        codes, scales = (
            raw.new_empty(shape.experts or 1, shape.rows, shape.columns // n) for n in (2, BLOCK)
        )
        part_scales = slots[-1].to(self._device, non_blocking=True, copy=True)
        for source in sources:
            packed = self._nvfp4(source, raw)
            # Eight codes to a word: a GPU copies single bytes several times slower.
            codes.view(torch.int32)[source.experts, source.rows] = _words(_own(packed.codes, source, 2))
            scales[source.experts, source.rows] = _own(packed.block_scales.view(torch.uint8), source, BLOCK)
            part_scales[source.experts, source.part] = packed.global_scale
        arranged = list(repack(shape, codes, scales.view(torch.float8_e4m3fn)))
        if self._partial:
            # Repacking only moves bits, so a repacked mask says which of them the update brings.
            for mask in (codes.zero_(), scales.zero_()):
                for source in sources:
                    mask[source.experts, source.rows] = 0xFF
            masks = repack(shape, codes, scales.view(torch.float8_e4m3fn))
            arranged = list(map(_blend, masks, arranged, slots))
        largest = part_scales.amax(dim=1)
        values = (*arranged, largest, part_scales / largest[:, None], part_scales)
        for slot, value in zip(slots, values, strict=True):
            slot.copy_(value, non_blocking=True)


def _own(values: torch.Tensor, source: StoredPart, columns_each: int = 1) -> torch.Tensor:
    """This rank's part of [experts, rows, columns]."""
    return take_slices(take_slices(values, 1, source.row_slices), 2, source.column_slices, columns_each)


def _blend(mask: torch.Tensor, new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    bits, new_bits, old_bits = (tensor.to(new.device).view(torch.uint8) for tensor in (mask, new, old))
    return (new_bits & bits | old_bits & ~bits).view(new.dtype)


def _words(codes: torch.Tensor) -> torch.Tensor:
    return (codes.clone() if codes.storage_offset() % 4 else codes).view(torch.int32)
