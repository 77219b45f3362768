"""An output gate, with any norm before it, as one Triton kernel."""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.integers import ceil_div, next_power_of_2
from nibbleflow.kernels.launch_gpu import pdl_launch_args, pdl_wait

TILE_ELEMENTS = 1024


@triton.jit
def _apply_gate(
    values: tl.tensor,
    gates: tl.tensor,
    gate_scale: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    EPSILON: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Process some heads of one token. The strides are those of the gates."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    column = tl.arange(0, BLOCK_WIDTH)[None, :]
    mask = (head < NUM_HEADS) & (column < WIDTH)
    offsets = (token * NUM_HEADS + head) * WIDTH + column
    pdl_wait(USE_PDL)
    value = tl.load(values + offsets, mask, 0).to(tl.float32)
    gate_offsets = token * TOKEN_STRIDE + head * HEAD_STRIDE + column * COLUMN_STRIDE
    gate = tl.load(gates + gate_offsets, mask, 0).to(tl.float32)
    if gate_scale is not None:
        gate *= tl.load(gate_scale)
    if norm is not None:
        value *= tl.rsqrt(tl.sum(value * value, axis=1, keep_dims=True) / WIDTH + EPSILON)
        value *= tl.load(norm + column, column < WIDTH, 0).to(tl.float32) * gate
    tl.store(out + offsets, value * tl.sigmoid(gate), mask)


def apply_gate(
    values: torch.Tensor,
    gates: torch.Tensor,
    gate_scale: torch.Tensor | None = None,
    norm: torch.Tensor | None = None,
    epsilon: float = 0.0,
) -> torch.Tensor:
    """Gate `values` as `gating.apply_gate` does."""
    num_tokens, num_heads, width = values.shape
    out = torch.empty_like(values)
    block_width = next_power_of_2(width)
    block_heads = max(TILE_ELEMENTS // block_width, 1)
    _apply_gate[(num_tokens, ceil_div(num_heads, block_heads))](
        values,
        gates,
        gate_scale,
        norm,
        out,
        EPSILON=epsilon,
        TOKEN_STRIDE=gates.stride(0),
        HEAD_STRIDE=gates.stride(1) if num_heads > 1 else 0,
        COLUMN_STRIDE=int(gates.shape[2] > 1),
        NUM_HEADS=num_heads,
        WIDTH=width,
        BLOCK_HEADS=block_heads,
        BLOCK_WIDTH=block_width,
        **pdl_launch_args(),
    )
    return out
