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
from nibbleflow.engine.layers.norm import AddNorm
from nibbleflow.engine.layers.parallel_ffn import ParallelBlock
from nibbleflow.engine.layers.resources import ModelResources, Update
from nibbleflow.models.architecture import LayerSpec
from nibbleflow.models.parts.attention import GQA
from nibbleflow.models.parts.delta_net import GatedDeltaNet
from nibbleflow.models.parts.mla import MLA
from nibbleflow.models.parts.mlp import MLP
from nibbleflow.models.parts.moe import MoE
from nibbleflow.models.parts.norm import Norm
from nibbleflow.models.parts.parallel_ffn import ParallelFFN

# The class that runs each kind of part.
MIXERS: dict[type, Any] = {GQA: SelfAttention, MLA: LatentAttention, GatedDeltaNet: LinearAttention}
FEED_FORWARD_BLOCKS: dict[type, Any] = {MLP: DenseBlock, MoE: SparseBlock, ParallelFFN: ParallelBlock}


class DecoderLayer:
    """A layer's mixer and then its feed-forward part, each after its norm."""

    def __init__(self, resources: ModelResources, spec: LayerSpec, index: int) -> None:
        self.index = index
        prefix = f"{index}."
        self.mixer_norm = _make_norm(resources, spec.mixer_norm, f"{prefix}attention_norm")
        self.mixer = MIXERS[type(spec.mixer)](resources, spec.mixer, prefix)
        self.ffn_norm = _make_norm(resources, spec.ffn_norm, f"{prefix}mlp_norm")
        self.ffn = FEED_FORWARD_BLOCKS[type(spec.ffn)](resources, spec.ffn, prefix)
        self.mixer_post_norm = None
        if spec.mixer_post_norm:
            self.mixer_post_norm = _make_norm(resources, spec.mixer_post_norm, f"{prefix}attention_post_norm")
        self.ffn_post_norm = None
        if spec.ffn_post_norm:
            self.ffn_post_norm = _make_norm(resources, spec.ffn_post_norm, f"{prefix}mlp_post_norm")
        self.scalar = resources.tensors.get(f"{prefix}scalar")
        weight_dtypes = tuple(
            (name.removeprefix(prefix), tensor.dtype)
            for name, tensor in resources.tensors.items()
            if name.startswith(prefix)
        )
        self.kernel_key = (spec, weight_dtypes)  # is equal for layers that launch the same kernels

    def forward(
        self, residual: torch.Tensor, update: Update | None, forward_batch: ForwardBatch
    ) -> Update | None:
        """Take the update of the layer before, and return any of its own. `residual` is changed in place."""
        mixed = self.mixer.forward(self.mixer_norm.forward(residual, update), forward_batch, self.index)
        if self.mixer_post_norm:
            mixed = Update(self.mixer_post_norm.of_update(mixed))
        output = self.ffn.forward(self.ffn_norm.forward(residual, mixed), residual, forward_batch)
        if self.ffn_post_norm:
            output = Update(self.ffn_post_norm.of_update(output))
        if self.scalar is None:
            return output
        assert self.ffn_post_norm, "only a post-norm leaves the output as one tensor"
        residual.add_(output.values).mul_(self.scalar)
        return None


class Decoder:
    """One rank's shard of a causal language model: the embedding, the layers, a norm and the LM head."""

    def __init__(self, resources: ModelResources) -> None:
        self.kernels = resources.kernels
        self.tp_group = resources.tp_group
        self.resources = resources
        self.architecture = resources.model
        self.embedding = resources.tensors["embedding"]
        self.vocab_shard_size = len(self.embedding)
        multipliers = self.architecture.multipliers
        normalizer = torch.tensor(multipliers.normalizer, dtype=self.embedding.dtype)
        self.embedding_gain = multipliers.embedding_gain * float(normalizer)
        self.position_embedding = resources.tensors.get("positions")
        self.norm = _make_norm(resources, self.architecture.norm, "norm")
        self.lm_head = resources.tensors["embedding" if self.architecture.tied_head else "head"]
        self.head_rounding = resources.input_rounding("head")
        self.layers = [
            DecoderLayer(resources, spec, index) for index, spec in enumerate(self.architecture.layers)
        ]

    def forward(self, forward_batch: ForwardBatch) -> torch.Tensor:
        """Return the hidden states after the final norm, [num_tokens, hidden_size]."""
        residual = self.embed(forward_batch.input_ids, forward_batch.positions)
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
        if cap := self.architecture.multipliers.logit_cap:
            self.kernels.soft_cap(logits, cap)
        return logits

    def warmup_model(self) -> "Decoder":
        """Return a copy with one layer for each `kernel_key`, which is enough to compile every kernel."""
        model = copy.copy(self)
        model.layers = list({layer.kernel_key: layer for layer in self.layers}.values())
        return model

    def embed(self, input_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Look up the embeddings. With several ranks, each contributes its shard of the vocabulary."""
        if self.tp_group.world_size == 1:
            embeddings = self.embedding.index_select(0, input_ids)
        else:
            local_ids = input_ids - self.tp_group.rank * self.vocab_shard_size
            clamped_ids = local_ids.clamp(0, self.vocab_shard_size - 1)
            embeddings = self.embedding.index_select(0, clamped_ids)
            embeddings = embeddings.where((clamped_ids == local_ids)[:, None], 0)
            embeddings = self.tp_group.all_reduce(embeddings)
        if self.embedding_gain != 1:
            embeddings *= self.embedding_gain
        if self.position_embedding is not None:
            embeddings.add_(self.position_embedding.index_select(0, positions))
        return embeddings


def _make_norm(resources: ModelResources, spec: Norm, name: str) -> AddNorm:
    return AddNorm(resources, name, resources.model.multipliers.epsilon_of(spec))
