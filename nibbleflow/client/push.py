"""Sends a trainer's tensors to an engine: as a stream of safetensors, or through a buffer that both map."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import httpx
import safetensors.torch
import torch

from nibbleflow.client.connection import Connection
from nibbleflow.engine.memory.handle import NUM_SLOTS, BufferHandle, aligned
from nibbleflow.engine.memory.shared import SharedBuffer, gpu_uuid
from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.files.shards import SAFETENSORS_DTYPES

Pairs = Iterable[tuple[str, torch.Tensor]]
CHUNK_BYTES = 1 << 20
MAX_BUCKET_TENSORS = 2048
ABANDON_SECONDS = 10
NO_PAIRS = "push takes (name, tensor) pairs, as from model.named_parameters()."


def push_tensors(
    http: Connection,
    tensors: Pairs | Mapping[str, torch.Tensor],
    transport: str,
    options: dict[str, Any],
) -> tuple[str, dict[str, Any]]:
    """Send the tensors as one update. Return the transport that was used, and the engine's reply."""
    if transport not in ("auto", "shared", "stream"):
        raise UsageError(f"transport must be auto, shared or stream, not {transport!r}.")
    pairs = map(_checked, named_pairs(tensors))
    first = next(pairs, None)
    if first is None:
        raise UsageError("There are no tensors to push.")
    info = http.json("GET", "/get_model_info").get("push")
    if not info:
        raise NibbleflowError(
            f"The engine at {http.url} takes no pushes. Only nibbleflow's built-in one does."
        )
    _, tensor = first
    if transport == "auto":
        transport = "shared" if tensor.is_cuda and gpu_uuid(tensor.device) == info["shared_gpu"] else "stream"
    if transport == "shared":
        return transport, _SharedPush(http).send(chain([first], pairs), options)
    route = f"/update_weights_from_stream?{httpx.QueryParams(options)}"
    return transport, http.json("POST", route, _as_safetensors(chain([first], pairs)), timeout=None)


def named_pairs(tensors: Pairs | Mapping[str, torch.Tensor]) -> Pairs:
    """Return a dictionary's items, or else the pairs as they are."""
    if not isinstance(tensors, Iterable):
        raise UsageError(NO_PAIRS)
    return tensors.items() if isinstance(tensors, Mapping) else tensors


def _checked(pair: Any) -> tuple[str, torch.Tensor]:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
        raise UsageError(NO_PAIRS)
    name, tensor = pair
    if not isinstance(tensor, torch.Tensor):
        raise UsageError(f"{name} is a {type(tensor).__name__}, and not a tensor.")
    if hasattr(tensor, "full_tensor"):
        raise UsageError(f"{name} is sharded over several processes. Send its full_tensor().")
    if tensor.is_meta or tensor.layout != torch.strided or _dtype_name(tensor) not in SAFETENSORS_DTYPES:
        raise UsageError(f"{name} holds no plain values: it is {tensor.dtype} on {tensor.device}.")
    return name, tensor.detach()


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _as_safetensors(tensors: Pairs) -> Iterator[bytes]:
    """Yield one file for each tensor, so that only one is in host memory at a time."""
    for name, tensor in tensors:
        content = safetensors.torch.save({name: tensor.cpu().contiguous()})
        for start in range(0, len(content), CHUNK_BYTES):
            yield content[start : start + CHUNK_BYTES]


class _SharedPush:
    """Fills one slot of the engine's buffer while the engine stages the other."""

    def __init__(self, http: Connection) -> None:
        self._http = http
        self._update_id: str | None = None
        self._buffers: list[SharedBuffer] = []  # one, unless several ranks have their own
        self._slot_bytes = 0
        self._slot = 0
        self._used_bytes = 0
        self._entries: list[tuple[str, str, list[int], int]] = []
        self._callers = ThreadPoolExecutor(NUM_SLOTS)
        self._staging: deque[Future[Any]] = deque()

    def send(self, tensors: Pairs, options: dict[str, Any]) -> dict[str, Any]:
        """Send and commit the tensors, and return the engine's reply."""
        try:
            for name, tensor in tensors:
                self._make_room(tensor.nbytes, options)
                self._copy(name, tensor)
            self._flush()
            self._close_buffers()
            return self._call("/commit_shared_update")
        except BaseException:
            if self._update_id:
                with suppress(NibbleflowError):
                    self._call("/abandon_shared_update", timeout=ABANDON_SECONDS)
            raise
        finally:
            self._close_buffers()
            self._callers.shutdown(wait=False)

    def _make_room(self, num_bytes: int, options: dict[str, Any]) -> None:
        if self._buffers and num_bytes <= self._slot_bytes:
            if self._used_bytes + num_bytes > self._slot_bytes or len(self._entries) == MAX_BUCKET_TENSORS:
                self._submit()
            return
        self._flush()
        self._close_buffers()
        if self._update_id:
            reply = self._call("/grow_shared_buffer", min_bytes=num_bytes)
        else:
            reply = self._call("/begin_shared_update", min_bytes=num_bytes, **options)
        self._update_id = reply["update_id"]
        for fields in reply["buffers"]:
            try:
                self._buffers.append(SharedBuffer.open(BufferHandle(*fields)))
            except NibbleflowError as error:
                raise NibbleflowError(f'{error} Push with transport="stream".') from None
        self._slot_bytes = self._buffers[0].handle.slot_bytes

    def _copy(self, name: str, tensor: torch.Tensor) -> None:
        """Copy a tensor at once, since the caller may reuse its memory for the next."""
        start = self._used_bytes
        for buffer in self._buffers:
            buffer.slots[self._slot][start : start + tensor.nbytes].view(tensor.dtype).view(
                tensor.shape
            ).copy_(tensor)
        self._entries.append((name, _dtype_name(tensor), list(tensor.shape), start))
        self._used_bytes = aligned(start + tensor.nbytes)

    def _submit(self) -> None:
        """Hand the slot to the engine, and wait until the next one is free."""
        if not self._entries:
            return
        for buffer in self._buffers:
            if (slot := buffer.slots[self._slot]).is_cuda:
                torch.cuda.current_stream(slot.device).synchronize()
        stage = partial(self._call, "/stage_shared_bucket", slot=self._slot, tensors=self._entries)
        self._staging.append(self._callers.submit(stage))
        self._slot = (self._slot + 1) % NUM_SLOTS
        self._entries = []
        self._used_bytes = 0
        if len(self._staging) == NUM_SLOTS:
            self._staging.popleft().result()

    def _flush(self) -> None:
        self._submit()
        while self._staging:
            self._staging.popleft().result()

    def _close_buffers(self) -> None:
        while self._buffers:
            self._buffers.pop().close()

    def _call(self, route: str, timeout: float | None = None, **fields: Any) -> dict[str, Any]:
        return self._http.json("POST", route, {"update_id": self._update_id, **fields}, timeout)
