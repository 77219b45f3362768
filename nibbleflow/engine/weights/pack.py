"""Turns a checkpoint into an image of the arena. Start-up and reload both load through here."""

from contextlib import AbstractContextManager, closing

import torch

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.checkpoint.formats import BLOCK
from nibbleflow.checkpoint.hashing import weight_version
from nibbleflow.checkpoint.manifest import changed, manifest_faults, read_manifest
from nibbleflow.checkpoint.nvfp4 import Packed, dequantize
from nibbleflow.checkpoint.parameters import Parameter
from nibbleflow.checkpoint.stored import UNTIED_HEAD
from nibbleflow.checkpoint.values import find_unusable
from nibbleflow.engine.weights.layout import Image, Layout
from nibbleflow.engine.weights.plan import Source, Stack, Unit, plan_units
from nibbleflow.engine.weights.reader import OpenShards, Reader
from nibbleflow.errors import CheckpointError, Fault


class Packer:
    def __init__(self, layout: Layout, device: torch.device, turn: AbstractContextManager[object]) -> None:
        self._turn = turn
        self._layout, self._device, self._reader = layout, device, Reader(device, layout.size)
        self._plans: dict[bool, tuple[object, list[Unit]]] = {}  # the last whole one and the last partial one

    def pack(self, checkpoint: Checkpoint, image: Image) -> str:
        """Returns the identity of the checkpoint's weights. After an exception, `image` is of no use."""
        shards_planned, units = self._plans.get(checkpoint.partial, (None, []))
        if shards_planned != checkpoint.shards:
            units = plan_units(checkpoint, self._layout, self._device)
            self._plans[checkpoint.partial] = (checkpoint.shards, units)
        manifest, writer = read_manifest(checkpoint.folder), _Writer(image, self._device, checkpoint.partial)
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
                changed(n) for n, digest in digests.items() if n not in files or files[n].xxh3 != digest
            ]
            faults += manifest_faults(checkpoint.folder, {n: files[n] for n in files.keys() - digests.keys()})
        if faults:
            raise CheckpointError(checkpoint.folder, faults)
        return weight_version(digests)


class _Writer:
    """Checks values as it writes them, but reads the verdicts only at the end: each read stalls a GPU."""

    def __init__(self, image: Image, device: torch.device, partial: bool) -> None:
        self._image, self._device, self._partial = image, device, partial
        self._checks: list[tuple[list[str], torch.Tensor, str]] = []

    def write(self, unit: Unit, raw: torch.Tensor) -> None:
        for parameter, sources in unit.sources:
            if parameter.name in self._image.layout.packed:
                self._write_packed(parameter, sources, raw)
            else:
                self._write_dense(parameter, sources, raw)
        if unit.tied_head:
            embedding = self._image.tensors["embedding"].to(self._device)
            differs = (unit.tied_head.collect(raw).to(embedding.dtype) != embedding).any()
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

    def _checked(self, stacks: dict[str, Stack], suffix: str, raw: torch.Tensor) -> torch.Tensor:
        values = stacks[suffix].collect(raw)
        self._checks.append((stacks[suffix].names, *find_unusable(suffix, values)))
        return values

    def _packed(self, source: Source, raw: torch.Tensor) -> Packed:
        return Packed(
            source.stacks["weight"].collect(raw),
            self._checked(source.stacks, "weight_scale", raw),
            self._checked(source.stacks, "weight_scale_2", raw).view(-1),
        )

    def _write_dense(self, parameter: Parameter, sources: list[Source], raw: torch.Tensor) -> None:
        slot = self._image.tensors[parameter.name]
        target = slot if parameter.experts else slot[None]
        for source in sources:
            if "weight_scale" in source.stacks:
                values = dequantize(self._packed(source, raw))
            else:
                values = self._checked(source.stacks, parameter.suffix, raw)
                values = values if parameter.columns else values.view(len(values), -1)  # scalars too
            if isinstance(source.experts, slice):  # straight into pinned staging, without a second copy
                target[source.experts, source.rows].copy_(values.to(slot.dtype))
            else:
                target[source.experts, source.rows] = values.to(slot.dtype).to(slot.device)

    def _write_packed(self, parameter: Parameter, sources: list[Source], raw: torch.Tensor) -> None:
        from nibbleflow.kernels.humming_gpu import repack

        shape = self._image.layout.packed[parameter.name]
        slots = [*self._image.nvfp4(parameter.name), self._image.tensors[f"{parameter.name}.part_scales"]]
        codes, scales = (
            raw.new_empty(shape.experts or 1, shape.rows, shape.columns // n) for n in (2, BLOCK)
        )
        part_scales = slots[-1].to(self._device, non_blocking=True, copy=True)
        for source in sources:
            packed = self._packed(source, raw)
            # Eight codes to a word: a GPU copies single bytes several times slower.
            codes.view(torch.int32)[source.experts, source.rows] = _words(packed.codes)
            scales[source.experts, source.rows] = packed.block_scales.view(torch.uint8)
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


def _blend(mask: torch.Tensor, new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    bits, new_bits, old_bits = (tensor.to(new.device).view(torch.uint8) for tensor in (mask, new, old))
    return (new_bits & bits | old_bits & ~bits).view(new.dtype)


def _words(codes: torch.Tensor) -> torch.Tensor:
    return (codes.clone() if codes.storage_offset() % 4 else codes).view(torch.int32)
