"""Lets a kernel start while the one before it finishes (programmatic dependent launch, from Hopper on)."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl


@cache
def can_overlap() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 9


def overlapped() -> dict[str, Any]:
    """Launch arguments for a Triton kernel that begins with `await_inputs`."""
    return {"OVERLAP": True, "launch_pdl": True} if can_overlap() else {"OVERLAP": False}


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Must come before the kernel touches memory that any other kernel writes or reads."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def release_next(OVERLAP: tl.constexpr) -> None:
    """For a kernel that starts work without waiting: lets the one after it be launched."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
