"""Runs the dense feed-forward block."""

import torch

from nibbleflow.engine.layers.forward_batch import ForwardBatch
from nibbleflow.engine.layers.resources import ModelResources, Update, add_bias
from nibbleflow.kernels.activation import gelu
from nibbleflow.models.parts.mlp import MLP


class DenseBlock:
    """This rank's share of an MLP's width."""

    def __init__(self, resources: ModelResources, spec: MLP, prefix: str) -> None:
        self.kernels = resources.kernels
        self.tp_group = resources.tp_group
        self.is_gated = spec.is_gated
        self.activation = spec.activation
        self.gate_up_proj = resources.linear(f"{prefix}gate_up")
        self.down_proj = resources.linear(f"{prefix}down")
        self.gate_up_bias = resources.tensors.get(f"{prefix}gate_up_bias")
        self.down_bias = resources.tensors.get(f"{prefix}down_bias")

    def forward(
        self, hidden_states: torch.Tensor, residual: torch.Tensor, forward_batch: ForwardBatch
    ) -> Update:
        return Update(add_bias(self.tp_group.all_reduce(self.local_output(hidden_states)), self.down_bias))

    def local_output(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """Return this rank's term of the output, without the bias."""
        intermediate = add_bias(self.gate_up_proj.forward(hidden_states), self.gate_up_bias)
        if self.is_gated:
            intermediate = self.kernels.act_and_mul(
                intermediate, self.gate_up_proj.relative_scales, None, self.activation
            )
        else:
            intermediate = gelu(intermediate)
        return self.down_proj.forward(intermediate)
