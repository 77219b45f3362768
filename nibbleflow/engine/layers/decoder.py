"""The decoder-only transformer that runs every family's list of layers."""

import copy
from typing import Any

import torch

from nibbleflow.engine.layers.attention import SelfAttention
from nibbleflow.engine.layers.delta_net import LinearAttention
from nibbleflow.engine.layers.forward_batch import ForwardBatch
from nibbleflow.engine.layers.mla import LatentAttention
from nibbleflow.engine.layers.mlp import DenseBlock
from nibbleflow.engine.layers.moe import SparseBlock
from nibbleflow.engine.layers.resources import ModelResources, Update
from nibbleflow.models.architecture import LayerSpec
from nibbleflow.models.parts.attention import GQA
from nibbleflow.models.parts.delta_net import GatedDeltaNet
from nibbleflow.models.parts.mla import MLA
from nibbleflow.models.parts.mlp import MLP
from nibbleflow.models.parts.moe import MoE
from nibbleflow.models.parts.norm import Norm

# The class that runs each kind of part.
MIXERS: dict[type, Any] = {GQA: SelfAttention, MLA: LatentAttention, GatedDeltaNet: LinearAttention}
FEED_FORWARD_BLOCKS: dict[type, Any] = {MLP: DenseBlock, MoE: SparseBlock}


class AddNorm:
    """A residual add fused with RMSNorm, or with LayerNorm if there is a bias."""

    def __init__(self, resources: ModelResources, spec: Norm, name: str) -> None:
        self._add_norm = resources.kernels.add_norm
        self.weight = resources.tensors[name]
        self.bias = resources.tensors.get(f"{name}_bias")
        self.epsilon = resources.model.multipliers.epsilon_of(spec)

    def forward(self, residual: torch.Tensor, update: Update | None) -> torch.Tensor:
        """Add an update to `residual` in place, and return the normalized sum."""
        values, topk_weights, shared = update or (None, None, None)
        return self._add_norm(residual, values, topk_weights, self.weight, self.epsilon, self.bias, shared)


class DecoderLayer:
    """A layer's mixer and then its feed-forward part, each after its norm."""

    def __init__(self, resources: ModelResources, spec: LayerSpec, index: int) -> None:
        self.index = index
        prefix = f"{index}."
        self.mixer_norm = AddNorm(resources, spec.mixer_norm, f"{prefix}attention_norm")
        self.mixer = MIXERS[type(spec.mixer)](resources, spec.mixer, prefix)
        self.ffn_norm = AddNorm(resources, spec.ffn_norm, f"{prefix}mlp_norm")
        self.ffn = FEED_FORWARD_BLOCKS[type(spec.ffn)](resources, spec.ffn, prefix)
        weight_dtypes = tuple(
            (name.removeprefix(prefix), tensor.dtype)
            for name, tensor in resources.tensors.items()
            if name.startswith(prefix)
        )
        self.kernel_key = (spec, weight_dtypes)  # is equal for layers that launch the same kernels

    def forward(self, residual: torch.Tensor, update: Update | None, forward_batch: ForwardBatch) -> Update:
        """Take the update of the layer before, and return this one's. `residual` is changed in place."""
        update = self.mixer.forward(self.mixer_norm.forward(residual, update), forward_batch, self.index)
        return self.ffn.forward(self.ffn_norm.forward(residual, update), forward_batch)


class Decoder:
    """One rank's shard of a causal language model: the embedding, the layers, a norm and the LM head."""

    def __init__(self, resources: ModelResources) -> None:
        self.kernels = resources.kernels
        self.tp_group = resources.tp_group
        self.architecture = resources.model
        self.embedding = resources.tensors["embedding"]
        self.vocab_shard_size = len(self.embedding)
        self.position_embedding = resources.tensors.get("positions")
        self.norm = AddNorm(resources, self.architecture.norm, "norm")
        self.lm_head = resources.tensors["embedding" if self.architecture.tied_head else "head"]
        self.head_rounding = resources.input_rounding("head")
        self.layers = [
            DecoderLayer(resources, spec, index) for index, spec in enumerate(self.architecture.layers)
        ]

    def forward(self, forward_batch: ForwardBatch) -> torch.Tensor:
        """Return the hidden states after the final norm, [num_tokens, hidden_size]."""
        residual = self._embed(forward_batch.input_ids, forward_batch.positions)
        update = None
        for layer in self.layers:
            update = layer.forward(residual, update, forward_batch)
        return self.norm.forward(residual, update)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """Return fp32 logits, [rows, vocab_size], gathered from all ranks."""
        if self.head_rounding:
            hidden_states = self.head_rounding(hidden_states)
        logits = self.kernels.compute_logits(hidden_states, self.lm_head)
        if self.tp_group.world_size > 1:
            logits = torch.cat(self.tp_group.all_gather(logits), dim=1)
            logits = logits[:, : self.architecture.vocab_size].contiguous()  # without the shards' padding
        if self.architecture.multipliers.logits_scaling != 1:
            logits.div_(self.architecture.multipliers.logits_scaling)
        return logits

    def warmup_model(self) -> "Decoder":
        """Return a copy with one layer for each `kernel_key`, which is enough to compile every kernel."""
        model = copy.copy(self)
        model.layers = list({layer.kernel_key: layer for layer in self.layers}.values())
        return model

    def _embed(self, input_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Look up the embeddings. With several ranks, each contributes its shard of the vocabulary."""
        if self.tp_group.world_size == 1:
            embeddings = self.embedding.index_select(0, input_ids)
        else:
            local_ids = input_ids - self.tp_group.rank * self.vocab_shard_size
            clamped_ids = local_ids.clamp(0, self.vocab_shard_size - 1)
            embeddings = self.embedding.index_select(0, clamped_ids)
            embeddings = embeddings.where((clamped_ids == local_ids)[:, None], 0)
            embeddings = self.tp_group.all_reduce(embeddings)
        if self.architecture.multipliers.embedding_gain != 1:
            embeddings *= self.architecture.multipliers.embedding_gain
        if self.position_embedding is not None:
            embeddings.add_(self.position_embedding.index_select(0, positions))
        return embeddings
