"""Moves the bits within each word of experts' codes, so that our kernels decode them in fewer steps.

Humming keeps a word's four pairs of codes as nibbles. Here three pairs lie as in bf16, shifted by 0, 3 and 6
bits, and the fourth takes the bits that are left. nvfp4.cuh reads them.
"""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.integers import ceil_div

BLOCK_WORDS = 2048


@triton.jit
def _as_bf16(nibbles: tl.tensor) -> tl.tensor:
    return (nibbles & 0x00080008) << 12 | (nibbles & 0x00070007) << 6


@triton.jit(do_not_specialize=["num_words"])
def _spread_bits(words: tl.tensor, num_words: int, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    word = tl.load(words + index, index < num_words, 0).to(tl.uint32, bitcast=True)
    spread = _as_bf16(word) | _as_bf16(word >> 8) >> 3 | _as_bf16(word >> 4) >> 6
    last = word >> 12
    spread |= (last & 0x00030003) << 13 | (last & 0x000C000C) << 8
    tl.store(words + index, spread.to(tl.int32, bitcast=True), index < num_words)


def spread_bits(codes: torch.Tensor) -> torch.Tensor:
    """Convert int32 words from Humming's layout, in place."""
    _spread_bits[(ceil_div(codes.numel(), BLOCK_WORDS),)](codes, codes.numel(), BLOCK=BLOCK_WORDS)
    return codes
