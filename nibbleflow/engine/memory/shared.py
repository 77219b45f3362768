"""A buffer that two processes map. The engine owns it, so that a sender's death takes nothing with it."""

import mmap
import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

import torch

from nibbleflow.engine.memory.handle import FILE_PREFIX, NUM_SLOTS, BufferHandle
from nibbleflow.errors import NibbleflowError


class SharedBuffer:
    """The slots through which buckets of tensors reach the engine, on a GPU or in host memory."""

    def __init__(self, handle: BufferHandle, memory: torch.Tensor, close: Callable[[], object]) -> None:
        self.handle = handle
        self.slots = list(memory.view(NUM_SLOTS, handle.slot_bytes))
        self._close = close

    @classmethod
    def create(cls, slot_bytes: int, device: torch.device) -> Self:
        """Allocate a buffer that other processes can open by its `handle`."""
        with ExitStack() as stack:
            if device.type == "cuda":
                from nibbleflow.engine.memory import shared_gpu

                memory, key = stack.enter_context(shared_gpu.exported(NUM_SLOTS * slot_bytes, device))
                return cls(BufferHandle(slot_bytes, gpu_uuid(device), key), memory, stack.pop_all().close)
            key = secrets.token_hex(8)
            descriptor = os.memfd_create(
                FILE_PREFIX + key
            )  # unlike /dev/shm, it has no small limit in Docker
            stack.callback(os.close, descriptor)
            os.ftruncate(descriptor, NUM_SLOTS * slot_bytes)
            handle = BufferHandle(slot_bytes, None, key, f"/proc/{os.getpid()}/fd/{descriptor}")
            return cls(handle, _mapped(descriptor), stack.pop_all().close)

    @classmethod
    def open(cls, handle: BufferHandle) -> Self:
        """Map another process's buffer."""
        with ExitStack() as stack:
            if handle.gpu:
                from nibbleflow.engine.memory import shared_gpu

                memory = stack.enter_context(shared_gpu.imported(handle, _device_with(handle.gpu)))
            else:
                descriptor = handle.open_file()
                stack.callback(os.close, descriptor)
                memory = _mapped(descriptor)
            return cls(handle, memory, stack.pop_all().close)

    def close(self) -> None:
        """Let go of the memory. No view of a slot may be used afterwards."""
        self.slots = []
        self._close()


def gpu_uuid(device: torch.device) -> str:
    """Return a name for a card that is the same in every process, which its index is not."""
    return str(torch.cuda.get_device_properties(device).uuid)


def _device_with(uuid: str) -> torch.device:
    devices = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    device = next((device for device in devices if gpu_uuid(device) == uuid), None)
    if device is None:
        raise NibbleflowError(f"The engine's buffer is on the GPU {uuid}, which this process does not see.")
    return device


def _mapped(descriptor: int) -> torch.Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)
