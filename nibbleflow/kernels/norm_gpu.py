"""The weighted expert sum, the residual addition and the norm in one pass."""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.launch_gpu import await_inputs, overlapped


@triton.jit
def _add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    topk_weights: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TERMS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    gain = tl.load(weight + column, inside, 0).to(tl.float32)
    await_inputs(OVERLAP)
    total = tl.load(residual + token * WIDTH + column, inside, 0).to(tl.float32)
    for term in tl.static_range(TERMS):
        value = tl.load(update + (token * TERMS + term) * WIDTH + column, inside, 0).to(tl.float32)
        if topk_weights is not None:
            value *= tl.load(topk_weights + token * TERMS + term)
        total += value
    if TERMS > 0:
        tl.store(residual + token * WIDTH + column, total, inside)
    if bias is not None:
        total = tl.where(inside, total - tl.sum(total) / WIDTH, 0.0)
    total = total * tl.rsqrt(tl.sum(total * total) / WIDTH + EPSILON) * gain
    if bias is not None:
        total += tl.load(bias + column, inside, 0).to(tl.float32)
    tl.store(out + token * WIDTH + column, total, inside)


def add_norm(
    residual: torch.Tensor,
    update: torch.Tensor | None,
    topk_weights: torch.Tensor | None,
    weight: torch.Tensor,
    epsilon: float,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    tokens, width = residual.shape
    terms = 0 if update is None else len(update) // tokens
    out = torch.empty_like(residual)
    block = 1 << (width - 1).bit_length()
    warps = min(max(block // 256, 1), 16)
    _add_norm[(tokens,)](
        residual,
        update,
        topk_weights,
        weight,
        bias,
        out,
        epsilon,
        width,
        block,
        terms,
        num_warps=warps,
        **overlapped(),
    )
    return out
