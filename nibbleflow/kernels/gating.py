"""Multiplies a part's output by a gate that a projection of its input opens."""

import torch

from nibbleflow.kernels.activation import deterministic_sigmoid


def apply_gate(
    values: torch.Tensor,
    gates: torch.Tensor,
    gate_scale: torch.Tensor | None = None,
    norm: torch.Tensor | None = None,
    epsilon: float = 0.0,
) -> torch.Tensor:
    """Return `values` [tokens, heads, width] times sigmoid(gates), which have that shape or a width of 1.

    The gates are first multiplied by `gate_scale`. With the weight of a `norm`, each head is normalized
    first, and the factor is silu(gates).
    """
    if gate_scale is not None:
        gates = gates * gate_scale
    if norm is not None:
        values = torch.nn.functional.rms_norm(values, norm.shape, norm, epsilon) * gates
    return values * deterministic_sigmoid(gates)
