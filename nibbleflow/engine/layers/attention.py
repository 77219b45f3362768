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
        self.qkv_epilogue = QkvEpilogue(
            self.qkv_proj.relative_scales,
            resources.tensors.get(f"{prefix}qkv_bias"),
            resources.tensors.get(f"{prefix}qk_norm"),
            spec.qk_norm_epsilon or 0.0,
            resources.cos_sin_caches[spec],
        )

    def forward(self, hidden_states: torch.Tensor, forward_batch: ForwardBatch, layer: int) -> Update:
        """Write the tokens' keys and values to the cache, and attend."""
        kv_cache = forward_batch.kv_caches[layer]
        qkv = self.qkv_proj.forward(hidden_states)
        queries = self.kernels.rope_and_store_kv(
            qkv, self.qkv_epilogue, forward_batch.positions, forward_batch.slot_mapping, kv_cache
        )
        output = self.o_proj.forward(forward_batch.attend[self.shape](queries, kv_cache).flatten(1))
        return Update(add_bias(self.tp_group.all_reduce(output), self.o_bias))
