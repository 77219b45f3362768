"""Activation functions."""

import math
from collections.abc import Callable

import torch

from nibbleflow.models.parts.mlp import Activation


def act_and_mul(
    gate_up: torch.Tensor,
    relative_scales: torch.Tensor | None,
    experts: torch.Tensor | None,
    activation: Activation = "silu",
    silu: Callable[[torch.Tensor], torch.Tensor] = torch.nn.functional.silu,
) -> torch.Tensor:
    """Return activation(gate) * up, [rows, width], for `gate_up` [rows, 2 * width].

    Gate and up are first multiplied by `relative_scales` [experts, 2]; `experts` gives each row's expert.
    """
    halves = gate_up.unflatten(1, (2, -1))
    if relative_scales is not None:
        row_scales = relative_scales if experts is None else relative_scales[experts.flatten()]
        halves = halves * row_scales[..., None]
    activate = gelu if activation == "gelu" else silu
    return activate(halves[:, 0]).mul_(halves[:, 1])


def soft_cap(logits: torch.Tensor, cap: float) -> None:
    """Replace float32 `logits` by cap * tanh(logits / cap). Infinity becomes NaN, to be noticed later."""
    logits.copy_(cap * torch.tanh(logits / cap) + 0 * logits)


def deterministic_silu(values: torch.Tensor) -> torch.Tensor:
    """Compute SiLU with the same rounding for every element.

    On a CPU, torch's own rounds differently in the elements left after the last whole SIMD vector.
    """
    return values / values.neg().exp_().add_(1)


def deterministic_sigmoid(values: torch.Tensor) -> torch.Tensor:
    """Compute the sigmoid with the same rounding for every element."""
    return 1 / values.neg().exp_().add_(1)


def gelu(values: torch.Tensor) -> torch.Tensor:
    """Compute GELU's tanh approximation. On a CPU it is written out, as `deterministic_silu` is."""
    if values.is_cuda:
        return torch.nn.functional.gelu(values, approximate="tanh")
    inner = values.square().mul_(0.044715).add_(1).mul_(values).mul_(math.sqrt(2 / math.pi))
    return inner.tanh_().add_(1).mul_(values).mul_(0.5)
