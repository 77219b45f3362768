"""The feed-forward activations."""

import math
from collections.abc import Callable

import torch


def silu_and_mul(
    gate_up: torch.Tensor,
    relative_scales: torch.Tensor | None,
    experts: torch.Tensor | None,
    silu: Callable[[torch.Tensor], torch.Tensor] = torch.nn.functional.silu,
) -> torch.Tensor:
    """`relative_scales` [experts, 2] finishes scaling the halves; `experts` picks one for each row."""
    halves = gate_up.unflatten(1, (2, -1))
    if relative_scales is not None:
        halves = (
            halves * (relative_scales if experts is None else relative_scales[experts.flatten()])[..., None]
        )
    return silu(halves[:, 0]).mul_(halves[:, 1])


def uniform_silu(values: torch.Tensor) -> torch.Tensor:
    """On a CPU, torch's own rounds differently in what is left after the last whole vector."""
    return values / values.neg().exp_().add_(1)


def gelu(values: torch.Tensor) -> torch.Tensor:
    """The approximation by tanh, spelled out on a CPU for the same reason."""
    if values.is_cuda:
        return torch.nn.functional.gelu(values, approximate="tanh")
    inner = values.square().mul_(0.044715).add_(1).mul_(values).mul_(math.sqrt(2 / math.pi))
    return inner.tanh_().add_(1).mul_(values).mul_(0.5)
