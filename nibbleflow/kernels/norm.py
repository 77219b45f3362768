"""Adds a sublayer's output to the residual stream and normalizes the sum."""

import torch


def add_norm(
    residual: torch.Tensor,
    update: torch.Tensor | None,
    mix: torch.Tensor | None,
    weight: torch.Tensor,
    epsilon: float,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Changes `residual` in place. With a `bias` it is LayerNorm, and else RMSNorm."""
    if update is not None:
        residual += mixed(update, mix)
    if bias is not None:
        return torch.nn.functional.layer_norm(residual, weight.shape, weight, bias, epsilon)
    return torch.nn.functional.rms_norm(residual, weight.shape, weight, epsilon)


def mixed(update: torch.Tensor, mix: torch.Tensor | None) -> torch.Tensor:
    """With `mix` [tokens, k], `update` has a row for each token and expert, and they are added in order."""
    if mix is None:
        return update
    first, *others = (update.view(*mix.shape, -1) * mix[..., None]).unbind(1)
    return sum(others, first).to(update.dtype)
