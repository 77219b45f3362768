"""Runs a gated delta net."""

import torch

from nibbleflow.engine.layers.forward_batch import ForwardBatch
from nibbleflow.engine.layers.resources import ModelResources, Update
from nibbleflow.kernels.delta_net import Decay
from nibbleflow.models.parts.delta_net import GatedDeltaNet


class LinearAttention:
    """A gated delta net over each request's state, for this rank's heads."""

    def __init__(self, resources: ModelResources, spec: GatedDeltaNet, prefix: str) -> None:
        self.kernels = resources.kernels
        self.tp_group = resources.tp_group
        self.shape = spec.cache(resources.tp_group.place)
        self.epsilon = spec.norm_epsilon
        self.input_proj = resources.linear(f"{prefix}inputs")
        self.gates_proj = resources.linear(f"{prefix}gates")
        self.o_proj = resources.linear(f"{prefix}output")
        self.conv = resources.tensors[f"{prefix}conv"]
        self.decay = Decay(resources.tensors[f"{prefix}A_log"], resources.tensors[f"{prefix}dt_bias"])
        self.output_norm = resources.tensors[f"{prefix}output_norm"]
        scales = self.input_proj.relative_scales
        self.qkv_scale = None if scales is None else scales[0, 0]
        self.gate_scale = None if scales is None else scales[0, 1]

    def forward(self, hidden_states: torch.Tensor, forward_batch: ForwardBatch, layer: int) -> Update:
        """Take each request's state through its tokens."""
        runs = forward_batch.runs
        state = forward_batch.states[layer]
        inputs = self.input_proj.forward(hidden_states)
        gates = self.gates_proj.forward(hidden_states)
        qkv = self.kernels.causal_conv(
            inputs[:, : self.shape.channels], self.qkv_scale, self.conv, runs, state
        )
        values = self.kernels.gated_delta_rule(qkv, gates, self.decay, runs, state)
        output_gates = inputs[:, self.shape.channels :].unflatten(1, (self.shape.heads, -1))
        values = self.kernels.apply_gate(
            values, output_gates, self.gate_scale, self.output_norm, self.epsilon
        )
        return Update(self.tp_group.all_reduce(self.o_proj.forward(values.flatten(1))))
