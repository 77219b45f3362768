"""The gated activations, and the logits' cap, as Triton kernels."""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.integers import ceil_div
from nibbleflow.kernels.launch_gpu import pdl_launch_args, pdl_wait
from nibbleflow.models.parts.mlp import Activation

TILE_ROWS = 4
TILE_COLUMNS = 256
CAP_BLOCK = 2048


@triton.jit(do_not_specialize=["num_rows"])
def _act_and_mul(
    gate_up: tl.tensor,
    relative_scales: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    IS_GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask = (row < num_rows) & (column < WIDTH)
    gate = tl.load(gate_up + row * 2 * WIDTH + column, mask, 0).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + column, mask, 0).to(tl.float32)
    if relative_scales is not None:
        if experts is not None:
            relative_scales += 2 * tl.load(experts + row, row < num_rows, 0)
        gate *= tl.load(relative_scales)
        up *= tl.load(relative_scales + 1)
    # (1 + tanh(x)) / 2 is sigmoid(2 x), and 1.5957... is twice the root of 2 / pi.
    argument = 1.5957691216057308 * gate * (1 + 0.044715 * gate * gate) if IS_GELU else gate
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(argument) * up, mask)


def act_and_mul(
    gate_up: torch.Tensor,
    relative_scales: torch.Tensor | None,
    experts: torch.Tensor | None,
    activation: Activation = "silu",
) -> torch.Tensor:
    """Return activation(gate) * up. The arguments are those of `activation.act_and_mul`."""
    num_rows = len(gate_up)
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(num_rows, width)
    grid = (ceil_div(num_rows, TILE_ROWS), ceil_div(width, TILE_COLUMNS))
    _act_and_mul[grid](
        gate_up,
        relative_scales,
        experts,
        out,
        num_rows,
        IS_GELU=activation == "gelu",
        WIDTH=width,
        BLOCK_M=TILE_ROWS,
        BLOCK_N=TILE_COLUMNS,
        **pdl_launch_args(),
    )
    return out


@triton.jit
def _soft_cap(logits: tl.tensor, CAP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = logits + tl.program_id(0).to(tl.int64) * WIDTH + column
    logit = tl.load(pointers, column < WIDTH, 0)
    tl.store(pointers, CAP * (2 * tl.sigmoid(logit * (2 / CAP)) - 1) + 0 * logit, column < WIDTH)


def soft_cap(logits: torch.Tensor, cap: float) -> None:
    """Cap the logits in place, as `activation.soft_cap` does."""
    num_rows, width = logits.shape
    _soft_cap[(num_rows, ceil_div(width, CAP_BLOCK))](logits, CAP=cap, WIDTH=width, BLOCK=CAP_BLOCK)
