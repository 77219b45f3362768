"""The product of a few rows with a small 16-bit matrix, such as a router, without the delay of cuBLAS."""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.gemm import linear
from nibbleflow.kernels.integers import next_power_of_2
from nibbleflow.kernels.launch_gpu import pdl_launch_args, pdl_wait

MAX_LOGITS = 2048  # each has a program of its own


@triton.jit
def _router_logits(
    inputs: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute one logit. Its weights are on their way before the previous kernel ends."""
    expert = tl.program_id(0)
    token = tl.program_id(1)
    k = tl.arange(0, BLOCK_K)
    weights = tl.load(weight + expert * K + k, k < K, 0).to(tl.float32)
    pdl_wait(USE_PDL)
    row = tl.load(inputs + token * K + k, k < K, 0).to(tl.float32)
    tl.store(out + token * tl.num_programs(0) + expert, tl.sum(weights * row))


def compute_logits(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Return inputs @ weight.T in float32, as `linear.compute_logits` does."""
    num_rows, in_features = inputs.shape
    if num_rows * len(weight) > MAX_LOGITS:
        return linear.compute_logits(inputs, weight)
    out = inputs.new_empty(num_rows, len(weight), dtype=torch.float32)
    _router_logits[(len(weight), num_rows)](
        inputs, weight, out, K=in_features, BLOCK_K=next_power_of_2(in_features), **pdl_launch_args()
    )
    return out
