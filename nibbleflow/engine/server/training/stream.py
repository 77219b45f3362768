"""Stages a body of safetensors files, laid end to end, while it arrives."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import closing

from nibbleflow.engine.memory.handle import NUM_SLOTS, BucketEntry, aligned
from nibbleflow.engine.server.training.update import Update, UpdateError
from nibbleflow.files.shards import StoredTensor, parse_tensors

LENGTH_BYTES = 8
MAX_HEADER_BYTES = 32 << 20  # twice that of 100,000 tensors; parsing one holds up all replies
MAX_BUCKET_TENSORS = 8192


class _Body:
    """A request's body, read in pieces of any size."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    async def has_more(self) -> bool:
        while not self._rest:
            chunk = await anext(self._chunks, None)
            if chunk is None:
                return False
            self._rest = memoryview(chunk)
        return True

    async def pieces(self, num_bytes: int, what: str) -> AsyncIterator[memoryview]:
        """Yield the next `num_bytes`, which are `what`."""
        while num_bytes:
            if not await self.has_more():
                raise UpdateError(f"The stream ends inside {what}.")
            piece = self._rest[:num_bytes]
            self._rest = self._rest[num_bytes:]
            num_bytes -= len(piece)
            yield piece

    async def read(self, num_bytes: int, what: str) -> bytes:
        return b"".join([piece async for piece in self.pieces(num_bytes, what)])


class _Buckets:
    """Fills one slot of the update's buffer while the worker stages the other."""

    def __init__(self, update: Update) -> None:
        self._update = update
        self._descriptor: int | None = None
        self._slot_bytes = 0
        self._slot = 0
        self._used_bytes = 0
        self._entries: list[BucketEntry] = []
        self._staging: asyncio.Task[bool] | None = None

    async def add(self, name: str, tensor: StoredTensor, body: _Body) -> None:
        """Move a tensor from the body into a slot."""
        num_bytes = tensor.end - tensor.start
        if self._used_bytes + num_bytes > self._slot_bytes or len(self._entries) == MAX_BUCKET_TENSORS:
            await self._submit()
        if self._descriptor is None or num_bytes > self._slot_bytes:
            await self.flush()
            handle, *_ = await self._update.share_buffer(num_bytes, on_gpu=False)
            self.close()
            self._descriptor = handle.open_file()
            self._slot_bytes = handle.slot_bytes
        self._entries.append(BucketEntry(name, tensor.dtype, list(tensor.shape), self._used_bytes))
        position = self._slot * self._slot_bytes + self._used_bytes
        async for piece in body.pieces(num_bytes, name):
            if os.pwrite(self._descriptor, piece, position) < len(piece):
                raise UpdateError("The host has no memory left for a bucket.")
            position += len(piece)
        self._used_bytes = aligned(self._used_bytes + num_bytes)

    async def flush(self) -> None:
        """Stage all that has been added."""
        await self._submit()
        await self._await_staging()

    def close(self) -> None:
        if self._staging:
            self._staging.add_done_callback(asyncio.Task.exception)  # the update reports its failure
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    async def _submit(self) -> None:
        if not self._entries:
            return
        await self._await_staging()
        self._staging = asyncio.create_task(self._update.stage(self._slot, self._entries))
        self._slot = (self._slot + 1) % NUM_SLOTS
        self._entries = []
        self._used_bytes = 0

    async def _await_staging(self) -> None:
        staging = self._staging
        self._staging = None
        if staging:
            await staging


async def stage_stream(update: Update, chunks: AsyncIterator[bytes]) -> None:
    """Stage every tensor of a request's body. Raise UpdateError if it is damaged, or if one is refused."""
    body = _Body(chunks)
    with closing(_Buckets(update)) as buckets:
        while await body.has_more():
            for name, tensor in await _read_header(body):
                await buckets.add(name, tensor, body)
        await buckets.flush()


async def _read_header(body: _Body) -> list[tuple[str, StoredTensor]]:
    """Read the next file's header, and list its tensors in the order of their bytes."""
    length = int.from_bytes(await body.read(LENGTH_BYTES, "a header"), "little")
    if length > MAX_HEADER_BYTES:
        raise UpdateError(f"The stream is not safetensors, or a header has over {MAX_HEADER_BYTES:,} bytes.")
    try:
        tensors = parse_tensors("the stream", await body.read(length, "a header"))
    except ValueError as error:
        raise UpdateError(f"The stream is not safetensors: {error}.") from None
    return sorted(tensors.items(), key=lambda item: (item[1].start, item[1].end))
