"""Streams a checkpoint's bytes onto the device, hashing each block on the way."""

import os
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from types import TracebackType

import torch

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.engine.weights.plan import Block
from nibbleflow.engine.weights.read_pool import SUPPORTED, InlineReads, ReadPool, Stretch
from nibbleflow.engine.weights.read_process import ENDED_EARLY
from nibbleflow.files.hashing import HASH_BLOCK, file_digest

MAX_PROCESSES = 16
BLOCKS_PER_PROCESS = 2  # in a slab, which is what one copy takes to the device
SLABS = 4
UNITS_AHEAD = 2


class OpenShards:
    """A checkpoint's files, held open so that a rename cannot mix two checkpoints in one load."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._digests = dict[Block, bytes]()
        self._sizes = {shard.name: shard.size for shard in checkpoint.shards}
        with ExitStack() as stack:
            self._files = {
                name: stack.enter_context((checkpoint.folder / name).open("rb")).fileno()
                for name in self._sizes
            }
            self._stamps = {name: self._stamp(name) for name in self._sizes}
            for name, size, header in checkpoint.shards:
                if self._stamps[name][0] != size or os.pread(self._files[name], len(header), 8) != header:
                    raise self._checkpoint.changed(name)
            self._close = stack.pop_all().close

    def __enter__(self) -> "OpenShards":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._close()

    def stretch(self, block: Block, place: int) -> Stretch:
        name = block[0]
        start = block[1] * HASH_BLOCK
        return Stretch(self._files[name], start, min(HASH_BLOCK, self._sizes[name] - start), place)

    def record(self, block: Block, status: int, digest: bytes) -> None:
        if status not in (0, ENDED_EARLY):
            raise OSError(status, os.strerror(status), str(self._checkpoint.folder / block[0]))
        if status or self._digests.setdefault(block, digest) != digest:
            raise self._checkpoint.changed(block[0])

    def digests(self) -> dict[str, str]:
        """Of each shard, once all of its blocks have been read."""
        for name, stamp in self._stamps.items():
            if self._stamp(name) != stamp:
                raise self._checkpoint.changed(name)
        return {
            name: file_digest(self._digests[name, index] for index in range(-(-size // HASH_BLOCK)))
            for name, size in self._sizes.items()
        }

    def _stamp(self, name: str) -> tuple[int, int]:
        status = os.fstat(self._files[name])
        return status.st_size, status.st_mtime_ns


class Reader:
    """Three stages at once: processes read, a thread copies to the device, and the caller packs."""

    def __init__(self, device: torch.device, expected_bytes: int) -> None:
        cores = os.cpu_count() or 1
        processes = min(MAX_PROCESSES, cores - cores // 4, 1 + expected_bytes // (64 << 20))
        self._device = device
        self._slab_blocks = BLOCKS_PER_PROCESS * processes
        size = SLABS * self._slab_blocks * HASH_BLOCK
        self._pool = ReadPool(size, processes, device.type == "cuda") if SUPPORTED else InlineReads(size)
        own_stream = (
            partial(torch.cuda.set_stream, torch.cuda.Stream(device)) if device.type == "cuda" else None
        )
        self._copier = ThreadPoolExecutor(1, "copy", own_stream)

    def stream(self, shards: OpenShards, units: Sequence[list[Block]]) -> Generator[torch.Tensor, None, None]:
        """Yields each unit's blocks end to end, while the next ones are on their way."""
        size = max(map(len, units)) * HASH_BLOCK
        count = min(len(units), UNITS_AHEAD + 1)
        buffers = [torch.empty(size, dtype=torch.uint8, device=self._device) for _ in range(count)]
        slabs = self._slabs(shards, units)
        filling = deque[Future[None]]()

        def fill(raw: torch.Tensor, blocks: int, last_use: torch.cuda.Event | None) -> None:
            if last_use:
                last_use.synchronize()
            for start, slab in zip(
                range(0, blocks * HASH_BLOCK, self._slab_blocks * HASH_BLOCK), slabs, strict=False
            ):
                raw[start : start + len(slab)].copy_(slab)

        def begin(unit: int) -> None:
            last_use = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
            filling.append(self._copier.submit(fill, buffers[unit % count], len(units[unit]), last_use))

        try:
            for unit in range(count):
                begin(unit)
            for unit in range(len(units)):
                filling.popleft().result()
                yield buffers[unit % count]
                if unit + count < len(units):
                    begin(unit + count)
        finally:  # nothing may touch the buffers or the files after this
            wait([future for future in filling if not future.cancel()])
            slabs.close()

    def _slabs(self, shards: OpenShards, units: Sequence[list[Block]]) -> Generator[torch.Tensor, None, None]:
        """Each is good until the next is asked for."""
        pool = self._pool
        step = self._slab_blocks
        batches = (blocks[first : first + step] for blocks in units for first in range(0, len(blocks), step))
        unread = zip(batches, cycle(range(0, len(pool.memory), step * HASH_BLOCK)))
        reading: deque[tuple[list[Block], int, list[int]]] = deque()
        pool.revive()
        try:
            while True:
                for blocks, place in islice(unread, SLABS - len(reading)):
                    stretches = [
                        shards.stretch(block, place + i * HASH_BLOCK) for i, block in enumerate(blocks)
                    ]
                    reading.append((blocks, place, pool.submit(stretches)))
                if not reading:
                    return
                blocks, place, tickets = reading[0]
                for block, outcome in zip(blocks, pool.collect(tickets), strict=True):
                    shards.record(block, *outcome)
                reading.popleft()
                yield pool.memory[place : place + len(blocks) * HASH_BLOCK]
        finally:
            if reading:
                pool.abandon()
