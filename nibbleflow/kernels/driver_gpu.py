"""Calls to CUDA's driver, and tensors over the memory that it hands out."""

from types import SimpleNamespace
from typing import Any

import torch

from nibbleflow.errors import NibbleflowError


def checked(result: tuple[Any, ...]) -> Any:
    """Return the values of a CUDA call's (status, *values), or raise if it failed."""
    if result[0] != 0:
        raise NibbleflowError(f"CUDA call failed: {result[0]!r}")
    return result[1] if len(result) == 2 else result[1:]


def use_device(device: torch.device) -> None:
    """Make a device's context current on this thread, which the driver does not do by itself."""
    torch.cuda.mem_get_info(device)


def bytes_at(address: int, num_bytes: int, device: torch.device) -> torch.Tensor:
    """View a device's memory as a tensor of bytes, which does not own it."""
    interface = {"shape": (num_bytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
    if memory.data_ptr() != address:  # torch has made a copy, which no one else would see
        raise NibbleflowError(f"The memory at {address:#x} is not on {device}.")
    return memory
