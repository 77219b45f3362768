"""The weighted expert sum, the residual addition and the norm as one Triton kernel."""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.integers import next_power_of_2
from nibbleflow.kernels.launch_gpu import pdl_launch_args, pdl_launch_dependents, pdl_wait


@triton.jit
def _add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    topk_weights: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    shared: tl.tensor,
    out: tl.tensor,
    EPSILON: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    NUM_UPDATES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Process one token. `NUM_UPDATES` is 0 without an update, 1 for a dense one, and top-k for experts."""
    pdl_launch_dependents(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    mask = column < HIDDEN_SIZE
    norm_weight = tl.load(weight + column, mask, 0).to(tl.float32)
    pdl_wait(USE_PDL)
    hidden = tl.load(residual + token * HIDDEN_SIZE + column, mask, 0).to(tl.float32)
    for index in tl.static_range(NUM_UPDATES):
        value = tl.load(update + (token * NUM_UPDATES + index) * HIDDEN_SIZE + column, mask, 0).to(tl.float32)
        if topk_weights is not None:
            value *= tl.load(topk_weights + token * NUM_UPDATES + index)
        hidden += value
    if shared is not None:
        hidden += tl.load(shared + token * HIDDEN_SIZE + column, mask, 0).to(tl.float32)
    if NUM_UPDATES > 0:
        tl.store(residual + token * HIDDEN_SIZE + column, hidden, mask)
    if bias is not None:
        hidden = tl.where(mask, hidden - tl.sum(hidden) / HIDDEN_SIZE, 0.0)
    hidden = hidden * tl.rsqrt(tl.sum(hidden * hidden) / HIDDEN_SIZE + EPSILON) * norm_weight
    if bias is not None:
        hidden += tl.load(bias + column, mask, 0).to(tl.float32)
    tl.store(out + token * HIDDEN_SIZE + column, hidden, mask)


def add_norm(
    residual: torch.Tensor,
    update: torch.Tensor | None,
    topk_weights: torch.Tensor | None,
    weight: torch.Tensor,
    epsilon: float,
    bias: torch.Tensor | None = None,
    shared: torch.Tensor | None = None,
) -> torch.Tensor:
    """Add `update` to `residual` in place and return the normalized sum, as `norm.add_norm` does."""
    num_tokens, hidden_size = residual.shape
    num_updates = 0 if update is None else len(update) // num_tokens
    out = torch.empty_like(residual)
    block = next_power_of_2(hidden_size)
    # The order of the sum of squares follows the warps, so their number must not depend on the batch.
    num_warps = min(max(block // 128, 1), 16)
    _add_norm[(num_tokens,)](
        residual,
        update,
        topk_weights,
        weight,
        bias,
        shared,
        out,
        EPSILON=epsilon,
        HIDDEN_SIZE=hidden_size,
        BLOCK=block,
        NUM_UPDATES=num_updates,
        num_warps=num_warps,
        **pdl_launch_args(),
    )
    return out
