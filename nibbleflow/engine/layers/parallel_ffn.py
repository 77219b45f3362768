"""Runs an MLP and a mixture of experts side by side."""

import torch

from nibbleflow.engine.layers.forward_batch import ForwardBatch
from nibbleflow.engine.layers.mlp import DenseBlock
from nibbleflow.engine.layers.moe import SparseBlock
from nibbleflow.engine.layers.norm import AddNorm
from nibbleflow.engine.layers.resources import ModelResources, Update
from nibbleflow.models.parts.parallel_ffn import DENSE_PREFIX, ParallelFFN


class ParallelBlock:
    """This rank's share of both branches."""

    def __init__(self, resources: ModelResources, spec: ParallelFFN, prefix: str) -> None:
        self.dense = DenseBlock(resources, spec.dense, prefix + DENSE_PREFIX)
        self.experts = SparseBlock(resources, spec.experts, prefix)
        self.expert_scales = resources.tensors[f"{prefix}expert_scales"]
        self.router_norm = AddNorm(resources, f"{prefix}router_norm", spec.norm_epsilon)
        self.experts_norm = AddNorm(resources, f"{prefix}experts_norm", spec.norm_epsilon)
        self.dense_post_norm = AddNorm(resources, f"{prefix}dense_post_norm", spec.norm_epsilon)
        self.experts_post_norm = AddNorm(resources, f"{prefix}experts_post_norm", spec.norm_epsilon)

    def forward(
        self, hidden_states: torch.Tensor, residual: torch.Tensor, forward_batch: ForwardBatch
    ) -> Update:
        """Return both branches' normalized outputs, which the next norm adds."""
        dense = self.dense.forward(hidden_states, residual, forward_batch)
        logits = self.experts.router_logits(self.router_norm.forward(residual))
        routing = self.experts.route(logits.mul_(residual.shape[1] ** -0.5), forward_batch)
        routing.topk_weights.mul_(self.expert_scales[routing.experts])
        sparse = self.experts.run_experts(self.experts_norm.forward(residual), routing)
        return Update(self.dense_post_norm.of_update(dense), shared=self.experts_post_norm.of_update(sparse))
