"""One rank's side of a push: it shares a buffer, and stages the buckets that a sender puts there."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import torch

from nibbleflow.engine.memory.handle import NUM_SLOTS, BucketEntry, BufferHandle, aligned
from nibbleflow.engine.memory.shared import SharedBuffer
from nibbleflow.engine.messages import PushKind
from nibbleflow.engine.weights.arena import Arena, StagedWeights
from nibbleflow.engine.weights.assembler import Assembler, NamedTensor
from nibbleflow.errors import NibbleflowError
from nibbleflow.formats.values import DTYPES

HOST_SLOT_BYTES = 128 << 20
GPU_SLOT_BYTES = 2 << 30  # each bucket costs a round trip, in which a GPU could have staged gigabytes
MIN_SLOT_BYTES = 1 << 20
PushStep = Literal["open", "share_buffer", "stage", "finish", "close"]


class Receiver:
    """The steps of one push after another. Each returns plain values, because followers send them on."""

    def __init__(self, arena: Arena) -> None:
        self.staged: StagedWeights | None = None
        self._arena = arena
        self._assembler: Assembler | None = None
        self._buffer: SharedBuffer | None = None
        self._is_partial = False
        model = arena.live.layout.model
        self.num_weights = sum(
            (each.experts or 1) * each.rows * (each.columns or 1) for each in model.parameters()
        )

    def run(self, step: PushStep, arguments: dict[str, Any]) -> dict[str, Any]:
        """Run the method that `step` names, beside serving."""
        with self._arena.side_stream():
            return getattr(self, f"_{step}")(**arguments) or {}

    def _open(self, kind: PushKind) -> None:
        arena = self._arena
        self._is_partial = kind == "partial"
        arena.require_memory()
        image = arena.live if kind == "trailing" else arena.open_staging(self._is_partial)
        self._assembler = Assembler(image, arena.index, arena.device, arena.launch_lock)
        if kind == "trailing":
            self._assembler.assume_complete()

    def _share_buffer(
        self, min_bytes: int, on_gpu: bool, existing: list[Any] | None = None
    ) -> dict[str, Any]:
        """Replace the buffer with one whose slots hold at least `min_bytes`, or with rank 0's `existing`."""
        self._close_buffer()
        device = self._arena.device if on_gpu else torch.device("cpu")
        if on_gpu and device.type != "cuda":
            raise NibbleflowError("The engine runs on a CPU, so it cannot receive weights in GPU memory.")
        if existing:
            self._buffer = SharedBuffer.open(BufferHandle(*existing))
        else:
            self._buffer = SharedBuffer.create(aligned(self._choose_slot_bytes(min_bytes, device)), device)
        return {"handle": list(self._buffer.handle)}

    def _choose_slot_bytes(self, min_bytes: int, device: torch.device) -> int:
        wanted = min(GPU_SLOT_BYTES if device.type == "cuda" else HOST_SLOT_BYTES, 4 * self.num_weights)
        if device.type == "cuda":
            free, _ = torch.cuda.mem_get_info(device)
            if free < 2 * NUM_SLOTS * min_bytes:
                torch.cuda.empty_cache()
            wanted = min(wanted, free // (2 * NUM_SLOTS))
        return max(wanted, min_bytes, MIN_SLOT_BYTES)

    def _stage(self, slot: int, entries: list[list[Any]]) -> dict[str, Any]:
        assert self._assembler is not None
        if self._buffer is None:
            raise NibbleflowError("No buffer has been shared for this update.")
        self._assembler.add_bucket(self._tensors_in(self._buffer.slots[slot], entries))
        return {"is_complete": self._assembler.is_complete, "missing": self._assembler.first_missing()}

    def _tensors_in(self, slot: torch.Tensor, entries: list[list[Any]]) -> Iterator[NamedTensor]:
        bucket = [BucketEntry(*entry) for entry in entries]
        ends = [entry.offset + math.prod(entry.shape) * DTYPES[entry.dtype].itemsize for entry in bucket]
        if max(ends, default=0) > len(slot):
            raise NibbleflowError(f"The bucket ends at byte {max(ends):,}, beyond its slot of {len(slot):,}.")
        raw = slot[: aligned(max(ends, default=0))].to(self._arena.device)
        for (name, dtype_name, shape, offset), end in zip(bucket, ends, strict=True):
            dtype = DTYPES[dtype_name]
            data = raw[offset:end]
            if offset % dtype.itemsize:  # a flattened bucket has no padding
                data = data.clone()
            yield NamedTensor(name, dtype_name, data.view(dtype).view(shape))

    def _finish(self, identity: str) -> None:
        assert self._assembler is not None
        self._assembler.require_finished(self._is_partial)
        self.staged = self._arena.seal_staging(None, identity, None)

    def _close(self) -> None:
        self._assembler = None
        self._close_buffer()

    def _close_buffer(self) -> None:
        buffer = self._buffer
        self._buffer = None
        if buffer:
            buffer.close()
