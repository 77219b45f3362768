"""Everything between the fused QKV projection and attention: bias, q/k norm, RoPE and the KV write."""

from typing import NamedTuple

import torch

PAGE_SIZE = 16  # tokens in a page of the KV cache


class LayerCache(NamedTuple):
    """One layer's paged KV cache."""

    keys: torch.Tensor  # [pages, kv heads, PAGE_SIZE, key_dim]
    values: torch.Tensor  # [pages, kv heads, PAGE_SIZE, head_dim]


class QkvEpilogue(NamedTuple):
    """The constants that `rope_and_store_kv` applies to one layer's QKV projection."""

    relative_scales: torch.Tensor | None  # [1, 3]: the factors that the GEMM left for q, k and v
    bias: torch.Tensor | None
    norms: torch.Tensor | None  # q's RMSNorm weight, then k's
    epsilon: float
    cos_sin: torch.Tensor  # [positions, rotary_dim]: cosines, then sines. A head's later dimensions stay
    has_gates: bool = False  # whether each query head is followed by a gate of its size, which is skipped
    normalizes_values: bool = False  # by an RMSNorm without a weight; it needs `norms`
    has_values: bool = True  # if not, the keys' projection gives them too


def rope_and_store_kv(
    qkv: torch.Tensor,
    epilogue: QkvEpilogue,
    positions: torch.Tensor,
    slots: torch.Tensor,
    cache: LayerCache,
) -> torch.Tensor:
    """Apply the epilogue, store keys and values in the cache, and return queries [tokens, heads, head_dim].

    `qkv` is [tokens, (heads + 2 * kv heads) * head_dim]. A token's slot is page * PAGE_SIZE + offset.
    """
    _, num_kv_heads, _, head_dim = cache.keys.shape
    heads = qkv.unflatten(1, (-1, head_dim))
    relative_scales = epilogue.relative_scales
    if not epilogue.has_values:
        heads = torch.cat([heads, heads[:, -num_kv_heads:]], dim=1)
        relative_scales = None if relative_scales is None else relative_scales[:, [0, 1, 1]]
    if epilogue.has_gates:
        heads = torch.cat([heads[:, : -2 * num_kv_heads : 2], heads[:, -2 * num_kv_heads :]], dim=1)
    num_heads = heads.shape[1] - 2 * num_kv_heads
    if relative_scales is not None:
        head_counts = torch.tensor([num_heads, num_kv_heads, num_kv_heads], device=qkv.device)
        heads = heads * relative_scales[0].repeat_interleave(head_counts)[:, None]
    if epilogue.bias is not None:
        heads = heads + epilogue.bias.view(-1, head_dim)
    qk = heads[:, :-num_kv_heads]
    values = heads[:, -num_kv_heads:]
    if epilogue.normalizes_values:
        values = torch.nn.functional.rms_norm(values, (head_dim,), None, epilogue.epsilon)
    if epilogue.norms is not None:
        qk = torch.nn.functional.rms_norm(qk, (head_dim,), None, epilogue.epsilon)
        qk[:, :num_heads] *= epilogue.norms[:head_dim]
        qk[:, num_heads:] *= epilogue.norms[head_dim:]
    cos, sin = epilogue.cos_sin[positions][:, None].chunk(2, dim=-1)
    num_pairs = cos.shape[-1]
    x1, x2, unturned = qk.split([num_pairs, num_pairs, head_dim - 2 * num_pairs], dim=-1)
    qk = torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin, unturned], dim=-1)
    page = slots // PAGE_SIZE
    offset = slots % PAGE_SIZE
    cache.keys[page, :, offset] = _saturating_cast(qk[:, num_heads:], cache.keys.dtype)
    # Attention multiplies stale values by zero, so a failed request must leave no NaN for a page's next user.
    cache.values[page, :, offset] = _saturating_cast(values.nan_to_num(), cache.values.dtype)
    return qk[:, :num_heads]


def _saturating_cast(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Convert to `dtype`, clamping to its range as a GPU's conversion to FP8 does."""
    largest = torch.finfo(dtype).max
    return values if dtype == values.dtype else values.clamp(-largest, largest).to(dtype)
