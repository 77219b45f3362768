"""Runs a mixture of experts."""

import torch

from nibbleflow.engine.layers.forward_batch import ForwardBatch
from nibbleflow.engine.layers.resources import ModelResources, Update
from nibbleflow.kernels.norm import combine_experts
from nibbleflow.models.parts.moe import MoE


class SparseBlock:
    """The router, and this rank's shard of every expert."""

    def __init__(self, resources: ModelResources, spec: MoE, prefix: str) -> None:
        self.kernels = resources.kernels
        self.tp_group = resources.tp_group
        self.spec = spec
        self.router = resources.tensors[f"{prefix}router"]
        self.gate_up_proj = resources.linear(f"{prefix}gate_up")
        self.down_proj = resources.linear(f"{prefix}down")

    def forward(self, hidden_states: torch.Tensor, forward_batch: ForwardBatch) -> Update:
        """Return each expert's output apart. With several ranks they are combined, before the all-reduce."""
        router_logits = self.kernels.compute_logits(hidden_states, self.router)
        routing = self.kernels.route(
            router_logits, self.spec.top_k, self.spec.normalize, forward_batch.num_actual_tokens
        )
        if forward_batch.routed_experts is not None:
            forward_batch.routed_experts.append(routing.experts)
        intermediate = self.gate_up_proj.forward_experts_silu(hidden_states, routing)
        if intermediate is None:  # there is no fused kernel for this case
            gate_up = self.gate_up_proj.forward_experts(hidden_states, routing)
            intermediate = self.kernels.silu_and_mul(
                gate_up, self.gate_up_proj.relative_scales, routing.experts
            )
        output = self.down_proj.forward_experts(intermediate, routing)
        if self.tp_group.world_size == 1:
            return Update(output, routing.topk_weights)
        return Update(self.tp_group.all_reduce(combine_experts(output, routing.topk_weights)))
