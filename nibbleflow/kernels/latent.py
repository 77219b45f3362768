"""The steps around latent attention: RoPE with the cache's write, and the GEMMs of each head."""

from typing import NamedTuple

import torch

from nibbleflow.kernels.gemm.linear import deterministic_linear
from nibbleflow.kernels.rope import PAGE_SIZE, LayerCache


class LatentRope(NamedTuple):
    """How one layer turns the RoPE dimensions of its queries and keys."""

    cos_sin: torch.Tensor  # [positions, rope_dim]: cosines, then sines
    is_interleaved: bool  # whether the inputs pair neighbours; the results always pair two halves


def rope_and_store_latent(
    rope_queries: torch.Tensor,
    rope_keys: torch.Tensor,
    latents: torch.Tensor,
    rope: LatentRope,
    positions: torch.Tensor,
    slots: torch.Tensor,
    cache: LayerCache,
    out: torch.Tensor,
) -> None:
    """Turn `rope_queries` [tokens, heads, rope_dim] into `out`, and cache the turned keys and the latents."""
    both = torch.cat([rope_queries, rope_keys[:, None]], dim=1)
    x1, x2 = both.unflatten(2, (-1, 2)).unbind(3) if rope.is_interleaved else both.chunk(2, dim=2)
    cos, sin = rope.cos_sin[positions][:, None].chunk(2, dim=-1)
    turned = torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], dim=2)
    out.copy_(turned[:, :-1])
    page = slots // PAGE_SIZE
    offset = slots % PAGE_SIZE
    cache.keys[page, 0, offset] = turned[:, -1].to(cache.keys.dtype)
    # Attention multiplies stale values by zero, so a failed request must leave no NaN for a page's next user.
    cache.values[page, 0, offset] = latents.to(cache.values.dtype).nan_to_num()


def per_head_gemm(inputs: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
    """Multiply `inputs` [tokens, heads, k] by `weight` [heads, n, k] into `out` [tokens, heads, n]."""
    out.copy_((inputs.transpose(0, 1) @ weight.mT).transpose(0, 1))


def deterministic_per_head_gemm(inputs: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
    """Run `per_head_gemm` with bits that do not depend on the batch."""
    for head, matrix in enumerate(weight):
        out[:, head] = deterministic_linear(inputs[:, head], matrix)
