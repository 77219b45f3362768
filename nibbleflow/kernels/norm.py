"""Adds a sublayer's output to the residual stream and normalizes the sum."""

import torch


def add_norm(
    residual: torch.Tensor,
    update: torch.Tensor | None,
    topk_weights: torch.Tensor | None,
    weight: torch.Tensor,
    epsilon: float,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Changes `residual` in place. With a `bias` it is LayerNorm, and else RMSNorm."""
    if update is not None:
        residual += combine_experts(update, topk_weights)
    if bias is not None:
        return torch.nn.functional.layer_norm(residual, weight.shape, weight, bias, epsilon)
    return torch.nn.functional.rms_norm(residual, weight.shape, weight, epsilon)


def combine_experts(update: torch.Tensor, topk_weights: torch.Tensor | None) -> torch.Tensor:
    """With `topk_weights` [tokens, k], `update` has a row for each token and expert, added in order."""
    if topk_weights is None:
        return update
    first, *others = (update.view(*topk_weights.shape, -1) * topk_weights[..., None]).unbind(1)
    return sum(others, first).to(update.dtype)
