"""Runs the norms of the residual stream, and those of a part's output."""

import torch

from nibbleflow.engine.layers.resources import ModelResources, Update


class AddNorm:
    """A residual add fused with RMSNorm, or with LayerNorm if there is a bias."""

    def __init__(self, resources: ModelResources, name: str, epsilon: float) -> None:
        self._add_norm = resources.kernels.add_norm
        self.weight = resources.tensors[name]
        self.bias = resources.tensors.get(f"{name}_bias")
        self.epsilon = epsilon

    def forward(self, residual: torch.Tensor, update: Update | None = None) -> torch.Tensor:
        """Add any update to `residual` in place, and return the normalized sum."""
        values, topk_weights, shared = update or (None, None, None)
        return self._add_norm(residual, values, topk_weights, self.weight, self.epsilon, self.bias, shared)

    def of_update(self, update: Update) -> torch.Tensor:
        """Return the norm of an update by itself, whose tensors this may overwrite."""
        if update.topk_weights is None:
            return self.forward(update.values, None if update.shared is None else Update(update.shared))
        return self.forward(update.values.new_zeros(len(update.topk_weights), len(self.weight)), update)
