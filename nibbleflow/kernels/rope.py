"""Everything between the fused q, k, v product and attention: bias, q/k norm, RoPE and the KV write."""

from typing import NamedTuple

import torch

PAGE_SIZE = 16  # tokens in a page of the KV cache


class LayerCache(NamedTuple):
    keys: torch.Tensor  # [pages, kv heads, PAGE_SIZE, head_dim]
    values: torch.Tensor


class QkvEpilogue(NamedTuple):
    relative_scales: torch.Tensor | None  # [1, 3]: finishes scaling q, k and v
    bias: torch.Tensor | None
    norms: torch.Tensor | None  # q's RMSNorm weight, then k's
    epsilon: float
    cos_sin: torch.Tensor  # [positions, head_dim]: cosines, then sines


def rope_and_store_kv(
    qkv: torch.Tensor,
    transform: QkvEpilogue,
    positions: torch.Tensor,
    slots: torch.Tensor,
    cache: LayerCache,
) -> torch.Tensor:
    """Writes each token's key and value at its slot (page * PAGE_SIZE + offset), and returns the queries."""
    _, kv_heads, _, head_dim = cache.keys.shape
    heads = qkv.unflatten(1, (-1, head_dim))
    counts = [heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads]
    if transform.relative_scales is not None:
        heads = (
            heads
            * transform.relative_scales[0].repeat_interleave(torch.tensor(counts, device=qkv.device))[:, None]
        )
    if transform.bias is not None:
        heads = heads + transform.bias.view(-1, head_dim)
    turned = heads[:, :-kv_heads]
    values = heads[:, -kv_heads:]
    if transform.norms is not None:
        turned = torch.nn.functional.rms_norm(turned, (head_dim,), None, transform.epsilon)
        turned[:, : counts[0]] *= transform.norms[:head_dim]
        turned[:, counts[0] :] *= transform.norms[head_dim:]
    cos, sin = transform.cos_sin[positions][:, None].chunk(2, dim=-1)
    first, second = turned.chunk(2, dim=-1)
    turned = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
    page = slots // PAGE_SIZE
    offset = slots % PAGE_SIZE
    cache.keys[page, :, offset] = _narrowed(turned[:, counts[0] :], cache.keys.dtype)
    # Attention multiplies stale values by zero, so a failed request must leave no NaN for a page's next user.
    cache.values[page, :, offset] = _narrowed(values.nan_to_num(), cache.values.dtype)
    return turned[:, : counts[0]]


def _narrowed(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Saturates, as a GPU's conversion to FP8 does."""
    largest = torch.finfo(dtype).max
    return values if dtype == values.dtype else values.clamp(-largest, largest).to(dtype)
