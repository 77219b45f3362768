"""Pins host memory that exists already. torch's own pinned memory comes in powers of two and is private."""

import weakref

import torch


def pin(buffer: torch.Tensor, owner: object) -> None:
    """Page-lock a host buffer for as long as `owner` lives."""
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0))
    weakref.finalize(owner, _unpin, buffer).atexit = False


def _unpin(buffer: torch.Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr())
