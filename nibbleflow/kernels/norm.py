"""The residual addition and the norm that follow each attention or MLP block."""

import torch


def add_norm(
    residual: torch.Tensor,
    update: torch.Tensor | None,
    topk_weights: torch.Tensor | None,
    weight: torch.Tensor,
    epsilon: float,
    bias: torch.Tensor | None = None,
    shared: torch.Tensor | None = None,
) -> torch.Tensor:
    """Add `update` to `residual` [tokens, hidden] in place, and return the normalized sum.

    The norm is LayerNorm if there is a `bias`, and RMSNorm otherwise. With `topk_weights`, `update` holds
    the experts' outputs, as for `combine_experts`. `shared` is a shared expert's, which is added too.
    """
    if update is not None:
        residual += combine_experts(update, topk_weights)
    if shared is not None:
        residual += shared
    if bias is not None:
        return torch.nn.functional.layer_norm(residual, weight.shape, weight, bias, epsilon)
    return torch.nn.functional.rms_norm(residual, weight.shape, weight, epsilon)


def combine_experts(update: torch.Tensor, topk_weights: torch.Tensor | None) -> torch.Tensor:
    """Add up each token's expert outputs in order, weighted by `topk_weights` [tokens, top_k].

    `update` is [tokens * top_k, hidden]. Without `topk_weights` it is returned as it is.
    """
    if topk_weights is None:
        return update
    weighted = update.view(*topk_weights.shape, -1) * topk_weights[..., None]
    first, *others = weighted.unbind(1)
    return sum(others, first).to(update.dtype)
