"""Streams a checkpoint's bytes onto the device, hashing each block on the way."""

import os
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from types import TracebackType
from typing import Self

import torch

from nibbleflow.checkpoint.folder import WeightFiles
from nibbleflow.engine.weights.plan import FileBlock, count_blocks
from nibbleflow.engine.weights.read_pool import POOL_SUPPORTED, InlineReadPool, ReadPool, ReadRequest
from nibbleflow.engine.weights.read_process import ENDED_EARLY
from nibbleflow.files.hashing import HASH_BLOCK, block_digest, file_digest

MAX_PROCESSES = 16
BLOCKS_PER_PROCESS = 2  # in a slab, which is what one copy takes to the device
NUM_SLABS = 4
PREFETCH_UNITS = 2
ZERO_BLOCK_DIGEST = block_digest(bytes(HASH_BLOCK))


class CheckpointFiles:
    """A checkpoint's safetensors files, held open so that a rename cannot mix two checkpoints in one load."""

    def __init__(self, checkpoint: WeightFiles) -> None:
        self._checkpoint = checkpoint
        self._block_digests = dict[FileBlock, bytes]()
        self._sizes = {file.name: file.size for file in checkpoint.shards}
        with ExitStack() as stack:
            self.fds = {
                name: stack.enter_context((checkpoint.folder / name).open("rb", buffering=0)).fileno()
                for name in self._sizes
            }
            self._stats_at_open = {name: self._size_and_mtime(name) for name in self._sizes}
            for name, size, header in checkpoint.shards:
                size_at_open, _ = self._stats_at_open[name]
                if size_at_open != size or os.pread(self.fds[name], len(header), 8) != header:
                    raise self._checkpoint.changed_error(name)
            self._close = stack.pop_all().close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._close()

    def read_request(self, block: FileBlock, memory_offset: int) -> ReadRequest:
        """Describe the read that puts a block at `memory_offset` in the pool's memory."""
        name, index = block
        start = index * HASH_BLOCK
        return ReadRequest(self.fds[name], start, min(HASH_BLOCK, self._sizes[name] - start), memory_offset)

    def record(self, block: FileBlock, status: int, digest: bytes) -> None:
        """Keep a block's digest. Raise if the read failed, or if an earlier read of it gave other bytes."""
        name, _ = block
        if status not in (0, ENDED_EARLY):
            raise OSError(status, os.strerror(status), str(self._checkpoint.folder / name))
        if status == ENDED_EARLY or self._block_digests.setdefault(block, digest) != digest:
            raise self._checkpoint.changed_error(name)

    def digests(self) -> dict[str, str]:
        """Return each file's digest, once all blocks have been read. Raise if a file changed meanwhile."""
        for name, stat in self._stats_at_open.items():
            if self._size_and_mtime(name) != stat:
                raise self._checkpoint.changed_error(name)
        return {
            name: file_digest(self._block_digests[name, index] for index in range(count_blocks(size)))
            for name, size in self._sizes.items()
        }

    def zero_blocks(self) -> dict[str, list[int]]:
        """Return, for each file, the offsets of the blocks that were read as nothing but zeros."""
        offsets: dict[str, list[int]] = {}
        for (name, index), digest in self._block_digests.items():
            if digest == ZERO_BLOCK_DIGEST:
                offsets.setdefault(name, []).append(index * HASH_BLOCK)
        return offsets

    def _size_and_mtime(self, name: str) -> tuple[int, int]:
        stat = os.fstat(self.fds[name])
        return stat.st_size, stat.st_mtime_ns


class BlockReader:
    """A pipeline of three stages: processes read, a thread copies to the device, and the caller packs."""

    def __init__(self, device: torch.device, expected_bytes: int) -> None:
        num_cores = os.cpu_count() or 1
        num_processes = min(MAX_PROCESSES, num_cores - num_cores // 4, 1 + expected_bytes // (64 << 20))
        self._device = device
        self._blocks_per_slab = BLOCKS_PER_PROCESS * num_processes
        pool_bytes = NUM_SLABS * self._blocks_per_slab * HASH_BLOCK
        self._pool: ReadPool | InlineReadPool
        if POOL_SUPPORTED:
            self._pool = ReadPool(pool_bytes, num_processes, pinned=device.type == "cuda")
        else:
            self._pool = InlineReadPool(pool_bytes)
        use_own_stream = None
        if device.type == "cuda":
            use_own_stream = partial(torch.cuda.set_stream, torch.cuda.Stream(device))
        self._copy_thread = ThreadPoolExecutor(1, "copy", initializer=use_own_stream)

    def stream(
        self, files: CheckpointFiles, units: Sequence[list[FileBlock]]
    ) -> Generator[torch.Tensor, None, None]:
        """Yield each unit's blocks end to end, as uint8 on the device, while the next units are read."""
        buffer_bytes = max(map(len, units)) * HASH_BLOCK
        num_buffers = min(len(units), PREFETCH_UNITS + 1)
        buffers = [
            torch.empty(buffer_bytes, dtype=torch.uint8, device=self._device) for _ in range(num_buffers)
        ]
        slabs = self._read_slabs(files, units)
        pending_fills = deque[Future[None]]()

        def fill(buffer: torch.Tensor, num_blocks: int, last_use: torch.cuda.Event | None) -> None:
            if last_use:
                last_use.synchronize()
            starts = range(0, num_blocks * HASH_BLOCK, self._blocks_per_slab * HASH_BLOCK)
            # `starts` comes first, so that zip stops without taking a slab of the next unit.
            for start, slab in zip(starts, slabs, strict=False):
                buffer[start : start + len(slab)].copy_(slab)

        def prefetch(index: int) -> None:
            last_use = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
            buffer = buffers[index % num_buffers]
            pending_fills.append(self._copy_thread.submit(fill, buffer, len(units[index]), last_use))

        try:
            for index in range(num_buffers):
                prefetch(index)
            for index in range(len(units)):
                pending_fills.popleft().result()
                yield buffers[index % num_buffers]
                if index + num_buffers < len(units):
                    prefetch(index + num_buffers)
        finally:  # nothing may touch the buffers or the files after this
            running_fills = [future for future in pending_fills if not future.cancel()]
            wait(running_fills)
            slabs.close()

    def _read_slabs(
        self, files: CheckpointFiles, units: Sequence[list[FileBlock]]
    ) -> Generator[torch.Tensor, None, None]:
        """Yield the units' blocks in host memory, a slab at a time. Each is valid until the next is taken."""
        pool = self._pool
        step = self._blocks_per_slab
        slab_blocks = (
            blocks[first : first + step] for blocks in units for first in range(0, len(blocks), step)
        )
        slab_offsets = cycle(range(0, len(pool.memory), step * HASH_BLOCK))
        unsubmitted = zip(slab_blocks, slab_offsets, strict=False)
        in_flight: deque[tuple[list[FileBlock], int, list[int]]] = deque()
        pool.restart_if_dead()
        try:
            while True:
                for blocks, offset in islice(unsubmitted, NUM_SLABS - len(in_flight)):
                    requests = [
                        files.read_request(block, offset + index * HASH_BLOCK)
                        for index, block in enumerate(blocks)
                    ]
                    in_flight.append((blocks, offset, pool.submit(requests)))
                if not in_flight:
                    return
                blocks, offset, tickets = in_flight[0]
                for block, (status, digest) in zip(blocks, pool.collect(tickets), strict=True):
                    files.record(block, status, digest)
                in_flight.popleft()
                yield pool.memory[offset : offset + len(blocks) * HASH_BLOCK]
        finally:
            if in_flight:
                pool.cancel_all()
