"""Decides between the kernels that were written for Hopper and those that run from Ampere on."""

import os
from functools import cache

import torch

SWITCH = "NIBBLEFLOW_PORTABLE_KERNELS"
HOPPER = (9, 0)
MIN_CAPABILITY = (8, 0)  # Ampere, the first with bf16
MIN_E4M3_CAPABILITY = (8, 9)  # Ada, the first on which Triton reads that type


@cache
def uses_portable_kernels() -> bool:
    """Say whether the card is not a Hopper, or the environment asks to treat it as another."""
    if os.environ.get(SWITCH, "0") not in ("", "0"):
        return True
    return torch.cuda.is_available() and torch.cuda.get_device_capability() != HOPPER


def limit_stages(num_stages: int) -> int:
    """Shorten a Triton pipeline for the portable kernels, since some cards have 99 KB of shared memory."""
    return min(num_stages, 2) if uses_portable_kernels() else num_stages


def reads_e4m3() -> bool:
    """Say whether Triton can read FP8 in that form on this card, or in its interpreter."""
    return not torch.cuda.is_available() or torch.cuda.get_device_capability() >= MIN_E4M3_CAPABILITY
