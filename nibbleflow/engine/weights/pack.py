"""Turns a checkpoint into an image of the arena. Start-up and reload both load through here."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial

import torch

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.checkpoint.manifest import Manifest, hash_mismatch, manifest_faults, read_manifest
from nibbleflow.engine.stall import unless_stalled
from nibbleflow.engine.weights.layout import Layout, WeightImage
from nibbleflow.engine.weights.parts import Part
from nibbleflow.engine.weights.plan import LoadUnit, plan_units
from nibbleflow.engine.weights.reader import BlockReader, CheckpointFiles
from nibbleflow.engine.weights.unfilled import require_filled, require_meant
from nibbleflow.engine.weights.writer import ImageWriter
from nibbleflow.errors import CheckpointError, Fault
from nibbleflow.files.hashing import weight_version
from nibbleflow.models.parameters import Parameter

Edit = Callable[[Parameter, list[Part]], None]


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

    def pack(self, checkpoint: Checkpoint, image: WeightImage, edit: Edit | None = None) -> str:
        """Write a checkpoint into `image`, and return the hash of its shards.

        `edit` may change each parameter's parts on their way. After an exception, `image` is of no use.
        """
        units = self._plan(checkpoint)
        writer = ImageWriter(image, self._device)
        manifest, files = unless_stalled(checkpoint.folder, partial(_open_files, checkpoint))
        with files:
            with closing(self._reader.stream(files, [unit.blocks for unit in units])) as stream:
                for unit, raw in zip(units, stream, strict=True):
                    with self._launch_lock:
                        _write_unit(writer, unit, raw, edit)
            digests, file_faults = unless_stalled(
                checkpoint.folder, partial(_check_files, checkpoint, manifest, files)
            )
        if faults := writer.take_faults() + file_faults:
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


def _write_unit(writer: ImageWriter, unit: LoadUnit, raw: torch.Tensor, edit: Edit | None) -> None:
    """Write a unit's parameters. `raw` holds the unit's blocks end to end, as uint8."""
    for parameter, stored_parts in unit.parameters:
        parts = [stored.gather(raw) for stored in stored_parts]
        if edit:
            edit(parameter, parts)
        writer.write(parameter, parts)
    if unit.tied_head:
        head = unit.tied_head.gather(raw)
        if edit:
            embedding, _ = unit.parameters[0]
            edit(embedding, [Part(0, slice(None), slice(None), None, [head])])
        writer.compare_with_embedding(head)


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
