"""Adds a sublayer's output to the residual stream and normalizes the sum."""

import torch


def add_norm(
    residual: torch.Tensor,
    update: torch.Tensor | None,
    mix: torch.Tensor | None,
    weight: torch.Tensor,
    epsilon: float,
) -> torch.Tensor:
    """Changes `residual` in place. With `mix` [tokens, k], `update` has a row for each token and expert."""
    if update is not None:
        if mix is not None:
            update = (update.view(*mix.shape, -1) * mix[..., None]).sum(dim=1)
        residual += update
    return torch.nn.functional.rms_norm(residual, weight.shape, weight, epsilon)
