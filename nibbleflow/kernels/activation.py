"""SiLU of the gate projection times the up projection."""

import torch


def gated_silu(
    gate_up: torch.Tensor, gains: torch.Tensor | None, experts: torch.Tensor | None
) -> torch.Tensor:
    """`gains` [experts, 2] finishes scaling the two halves; `experts` says which of its rows a row takes."""
    halves = gate_up.unflatten(1, (2, -1))
    if gains is not None:
        halves = halves * (gains if experts is None else gains[experts.flatten()])[..., None]
    return torch.nn.functional.silu(halves[:, 0]).mul_(halves[:, 1])
