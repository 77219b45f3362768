"""Reads shards onto the device with many threads, hashing each block while it is in the CPU's cache."""

import os
import queue
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from types import TracebackType

import torch

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.checkpoint.hashing import HASH_BLOCK, block_digest, file_digest
from nibbleflow.engine.weights.plan import Block
from nibbleflow.errors import CheckpointError, Fault

BLOCKS_PER_TASK = 2
UNITS_AHEAD = 2
MAX_THREADS = 16


class OpenShards:
    """A checkpoint's files, held open so that a rename cannot mix two checkpoints in one load."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._digests = checkpoint, dict[Block, bytes]()
        self._sizes = {shard.name: shard.size for shard in checkpoint.shards}
        with ExitStack() as stack:
            self._files = {
                name: stack.enter_context((checkpoint.folder / name).open("rb")).fileno()
                for name in self._sizes
            }
            self._stamps = {name: self._stamp(name) for name in self._sizes}
            for name, size, header in checkpoint.shards:
                if self._stamps[name][0] != size or os.pread(self._files[name], len(header), 8) != header:
                    raise self._changed(name)
            self._close = stack.pop_all().close

    def __enter__(self) -> "OpenShards":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._close()

    def read(self, block: Block, into: memoryview) -> None:
        name, start = block[0], block[1] * HASH_BLOCK
        into = into[: min(HASH_BLOCK, self._sizes[name] - start)]
        done = 0
        while done < len(into):
            if not (count := os.preadv(self._files[name], [into[done:]], start + done)):
                raise self._changed(name)
            done += count
        digest = block_digest(into)
        if self._digests.setdefault(block, digest) != digest:
            raise self._changed(name)

    def digests(self) -> dict[str, str]:
        """Of each shard, once all of its blocks have been read."""
        for name, stamp in self._stamps.items():
            if self._stamp(name) != stamp:
                raise self._changed(name)
        return {
            name: file_digest(self._digests[name, index] for index in range(-(-size // HASH_BLOCK)))
            for name, size in self._sizes.items()
        }

    def _stamp(self, name: str) -> tuple[int, int]:
        status = os.fstat(self._files[name])
        return status.st_size, status.st_mtime_ns

    def _changed(self, name: str) -> CheckpointError:
        fault = Fault(name, "changed while it was being read")
        return CheckpointError(self._checkpoint.folder, [fault], "Finish writing it before you load it.")


class Reader:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        threads = min(MAX_THREADS, os.cpu_count() or 1)
        self._pool = ThreadPoolExecutor(threads, "read")
        self._lanes = queue.SimpleQueue[tuple[torch.Tensor, torch.cuda.Stream]]()
        for _ in range(threads if device.type == "cuda" else 0):
            pinned = torch.empty(BLOCKS_PER_TASK * HASH_BLOCK, dtype=torch.uint8, pin_memory=True)
            self._lanes.put((pinned, torch.cuda.Stream(device)))

    def stream(self, shards: OpenShards, units: Sequence[list[Block]]) -> Generator[torch.Tensor, None, None]:
        """Yields each unit's blocks end to end, while the next ones are being read."""
        size = max(map(len, units)) * HASH_BLOCK
        count = min(len(units), UNITS_AHEAD + 1)
        buffers = [torch.empty(size, dtype=torch.uint8, device=self._device) for _ in range(count)]
        reading: deque[list[Future[None]]] = deque()

        def begin(unit: int) -> None:
            if self._device.type == "cuda":
                torch.cuda.current_stream().synchronize()  # the buffer's last reader must be done
            blocks, raw = units[unit], buffers[unit % count]
            reading.append(
                [
                    self._pool.submit(
                        self._read, shards, blocks[i : i + BLOCKS_PER_TASK], raw[i * HASH_BLOCK :]
                    )
                    for i in range(0, len(blocks), BLOCKS_PER_TASK)
                ]
            )

        try:
            for unit in range(count):
                begin(unit)
            for unit in range(len(units)):
                for future in reading[0]:
                    future.result()
                reading.popleft()
                yield buffers[unit % count]
                if unit + count < len(units):
                    begin(unit + count)
        finally:  # no thread may touch the buffers or the files after this
            wait([future for futures in reading for future in futures if not future.cancel()])

    def _read(self, shards: OpenShards, blocks: list[Block], raw: torch.Tensor) -> None:
        def fill(host: torch.Tensor) -> None:
            view = memoryview(host.numpy())  # type: ignore[arg-type]
            for index, block in enumerate(blocks):
                shards.read(block, view[index * HASH_BLOCK :])

        if not raw.is_cuda:
            fill(raw)
            return
        pinned, stream = lane = self._lanes.get()
        try:
            fill(pinned)
            with torch.cuda.stream(stream):
                raw[: len(blocks) * HASH_BLOCK].copy_(pinned[: len(blocks) * HASH_BLOCK])
        finally:
            self._lanes.put(lane)
