"""Runs a mixture of experts."""

import torch

from nibbleflow.engine.layers.forward_batch import ForwardBatch
from nibbleflow.engine.layers.mlp import DenseBlock
from nibbleflow.engine.layers.resources import ModelResources, Update
from nibbleflow.kernels.norm import combine_experts
from nibbleflow.kernels.routing import GroupLimit, Routing
from nibbleflow.models.parts.moe import SHARED_PREFIX, MoE


class SparseBlock:
    """The router, and this rank's shard of every expert."""

    def __init__(self, resources: ModelResources, spec: MoE, prefix: str) -> None:
        self.kernels = resources.kernels
        self.tp_group = resources.tp_group
        self.spec = spec
        self.router = resources.tensors[f"{prefix}router"]
        self.gate_up_proj = resources.linear(f"{prefix}gate_up")
        self.down_proj = resources.linear(f"{prefix}down")
        self.router_bias = resources.tensors.get(f"{prefix}router_bias")
        self.shared_router = resources.tensors.get(f"{prefix}shared_router")
        self.shared = DenseBlock(resources, spec.shared, prefix + SHARED_PREFIX) if spec.shared else None

    def forward(
        self, hidden_states: torch.Tensor, residual: torch.Tensor, forward_batch: ForwardBatch
    ) -> Update:
        return self.run_experts(hidden_states, self.route(self.router_logits(hidden_states), forward_batch))

    def router_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.kernels.compute_logits(hidden_states, self.router)

    def route(self, logits: torch.Tensor, forward_batch: ForwardBatch) -> Routing:
        """Choose each token's experts, and note the choice if it is being recorded."""
        routing = self._choose(logits, forward_batch.num_actual_tokens)
        if forward_batch.routed_experts is not None:
            forward_batch.routed_experts.append(routing.experts)
        return routing

    def run_experts(self, hidden_states: torch.Tensor, routing: Routing) -> Update:
        """Return each expert's output apart. With several ranks they are combined, before the all-reduce."""
        intermediate = None
        if self.spec.activation == "silu":
            intermediate = self.gate_up_proj.forward_experts_silu(hidden_states, routing)
        if intermediate is None:  # there is no fused kernel for this case
            gate_up = self.gate_up_proj.forward_experts(hidden_states, routing)
            intermediate = self.kernels.act_and_mul(
                gate_up, self.gate_up_proj.relative_scales, routing.experts, self.spec.activation
            )
        output = self.down_proj.forward_experts(intermediate, routing)
        shared = self.shared.local_output(hidden_states) if self.shared else None
        if shared is not None and self.shared_router is not None:
            gates = self.kernels.compute_logits(hidden_states, self.shared_router)
            shared = self.kernels.apply_gate(shared[:, None], gates[:, None])[:, 0]
        if self.tp_group.world_size == 1:
            return Update(output, routing.topk_weights, shared)
        combined = combine_experts(output, routing.topk_weights)
        return Update(self.tp_group.all_reduce(combined if shared is None else combined.add_(shared)))

    def _choose(self, logits: torch.Tensor, real_rows: torch.Tensor) -> Routing:
        spec = self.spec
        if spec.routing is None:
            return self.kernels.route(logits, spec.top_k, spec.normalize, real_rows)
        limit = GroupLimit(spec.routing.num_groups, spec.routing.top_groups)
        return self.kernels.route_in_groups(
            logits,
            self.router_bias,
            limit,
            spec.top_k,
            spec.normalize,
            spec.routing.routed_scaling,
            real_rows,
        )
