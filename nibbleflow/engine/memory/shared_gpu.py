"""GPU memory that two processes map, by CUDA's IPC handles. torch's own way of sharing needs pickles."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from cuda.bindings import driver

from nibbleflow.engine.memory.handle import NUM_SLOTS, BufferHandle
from nibbleflow.errors import NibbleflowError
from nibbleflow.kernels.driver_gpu import bytes_at, checked, use_device

IPC_HANDLE_BYTES = 64


@contextmanager
def exported(num_bytes: int, device: torch.device) -> Iterator[tuple[torch.Tensor, str]]:
    """Allocate memory, and yield it with its IPC handle."""
    use_device(device)
    status, address = driver.cuMemAlloc(num_bytes)
    if status != 0:
        raise NibbleflowError(f"The GPU has no room for a buffer of {num_bytes / 1e9:.1f} GB ({status!r}).")
    try:
        ipc_handle = checked(driver.cuIpcGetMemHandle(address))
        yield (
            bytes_at(int(address), num_bytes, device),
            ctypes.string_at(ipc_handle.getPtr(), IPC_HANDLE_BYTES).hex(),
        )
    finally:
        use_device(device)
        checked(driver.cuMemFree(address))


@contextmanager
def imported(handle: BufferHandle, device: torch.device) -> Iterator[torch.Tensor]:
    """Map the memory that another process has exported."""
    ipc_handle = driver.CUipcMemHandle()
    ctypes.memmove(ipc_handle.getPtr(), bytes.fromhex(handle.key).ljust(IPC_HANDLE_BYTES), IPC_HANDLE_BYTES)
    with torch.cuda.device(device):
        use_device(device)
        flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        status, address = driver.cuIpcOpenMemHandle(ipc_handle, flags)
    if status != 0:
        raise NibbleflowError(
            f"The engine's GPU buffer cannot be opened ({status!r}). It may run in another container."
        )
    try:
        yield bytes_at(int(address), NUM_SLOTS * handle.slot_bytes, device)
    finally:
        with torch.cuda.device(device):
            torch.cuda.current_stream().synchronize()  # a copy into it may still be running
            checked(driver.cuIpcCloseMemHandle(address))
