"""Runs grouped-query attention."""

import torch

from nibbleflow.engine.layers.forward_batch import ForwardBatch
from nibbleflow.engine.layers.resources import ModelResources, Update, add_bias
from nibbleflow.kernels.rope import QkvEpilogue
from nibbleflow.models.parts.attention import GQA


class SelfAttention:
    """Self-attention over the paged KV cache, for this rank's heads."""

    def __init__(self, resources: ModelResources, spec: GQA, prefix: str) -> None:
        self.kernels = resources.kernels
        self.tp_group = resources.tp_group
        self.shape = spec.cache(resources.tp_group.place)
        self.qkv_proj = resources.linear(f"{prefix}qkv")
        self.o_proj = resources.linear(f"{prefix}output")
        self.o_bias = resources.tensors.get(f"{prefix}output_bias")
        scales = self.qkv_proj.relative_scales
        self.gate_scale = None if scales is None else scales[0, 0]
        self.qkv_epilogue = QkvEpilogue(
            scales,
            resources.tensors.get(f"{prefix}qkv_bias"),
            resources.tensors.get(f"{prefix}qk_norm"),
            spec.qk_norm_epsilon or 0.0,
            resources.cos_sin_caches[spec],
            has_gates=spec.has_output_gate,
            normalizes_values=spec.has_value_norm,
            has_values=len(spec.qkv_modules) != 2,
        )

    def forward(self, hidden_states: torch.Tensor, forward_batch: ForwardBatch, layer: int) -> Update:
        """Write the tokens' keys and values to the cache, and attend."""
        kv_cache = forward_batch.kv_caches[layer]
        qkv = self.qkv_proj.forward(hidden_states)
        queries = self.kernels.rope_and_store_kv(
            qkv, self.qkv_epilogue, forward_batch.positions, forward_batch.slot_mapping, kv_cache
        )
        values = forward_batch.attend[self.shape](queries, kv_cache)
        if self.qkv_epilogue.has_gates:
            gates = qkv.unflatten(1, (-1, self.shape.head_dim))[:, 1 : 2 * self.shape.heads : 2]
            values = self.kernels.apply_gate(values, gates, self.gate_scale)
        output = self.o_proj.forward(values.flatten(1))
        return Update(add_bias(self.tp_group.all_reduce(output), self.o_bias))
