"""Programmatic dependent launch (PDL), which lets a kernel start while the one before it finishes."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.portability import uses_portable_kernels


@cache
def supports_pdl() -> bool:
    """Return whether kernels are launched with PDL, which Hopper introduced."""
    return torch.cuda.is_available() and not uses_portable_kernels()


def pdl_launch_args() -> dict[str, Any]:
    """Return the launch arguments for a Triton kernel that takes `USE_PDL`."""
    return {"USE_PDL": True, "launch_pdl": True} if supports_pdl() else {"USE_PDL": False}


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr) -> None:
    """Wait for the previous kernel to finish, and let the next one be launched.

    This must come before the kernel touches memory that any other kernel writes or reads.
    """
    if USE_PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def pdl_launch_dependents(USE_PDL: tl.constexpr) -> None:
    """Let the next kernel be launched, without waiting for the previous one.

    A short kernel begins with this, so that the next can fetch its weights in the meantime. It must not run
    just before `attend_suffixes` or the experts' second GEMM, which read what it would have waited for.
    """
    if USE_PDL:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor, mask: tl.tensor, NUM_BYTES: tl.constexpr, USE_PDL: tl.constexpr) -> None:
    """Bring the bytes at each pointer into the L2 cache. That is harmless even while a kernel writes them."""
    if USE_PDL:
        tl.inline_asm_elementwise(
            "{.reg .pred p; setp.ne.u32 p, $2, 0; "
            "@p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;}",
            "=r,l,r",
            [pointers.to(tl.int64), tl.where(mask, NUM_BYTES, 0)],
            tl.int32,
            is_pure=False,
            pack=1,
        )
