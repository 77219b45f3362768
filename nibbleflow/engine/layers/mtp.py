"""Runs a layer for multi-token prediction."""

import torch

from nibbleflow.engine.layers.decoder import Decoder, DecoderLayer
from nibbleflow.engine.layers.forward_batch import ForwardBatch
from nibbleflow.engine.layers.norm import AddNorm
from nibbleflow.models.architecture import MTP_PREFIX


class MtpLayer:
    """A decoder layer after the model's last. It shares the model's embedding and head."""

    def __init__(self, model: Decoder) -> None:
        resources = model.resources
        architecture = model.architecture
        epsilon = architecture.norm.norm_epsilon
        self.model = model
        self.embedding_norm = AddNorm(resources, f"{MTP_PREFIX}embedding_norm", epsilon)
        self.hidden_norm = AddNorm(resources, f"{MTP_PREFIX}hidden_norm", epsilon)
        self.projection = resources.linear(f"{MTP_PREFIX}projection")
        self.layer = DecoderLayer(resources, architecture.layers[-1], len(architecture.layers))
        self.norm = AddNorm(resources, f"{MTP_PREFIX}norm", epsilon)

    def forward(self, hidden_states: torch.Tensor, forward_batch: ForwardBatch) -> torch.Tensor:
        """Return hidden states for the head. The batch's `input_ids` are the tokens after its positions."""
        embeddings = self.model.embed(forward_batch.input_ids, forward_batch.positions)
        inputs = [self.embedding_norm.forward(embeddings), self.hidden_norm.forward(hidden_states)]
        residual = self.projection.forward(torch.cat(inputs, dim=1))
        return self.norm.forward(residual, self.layer.forward(residual, None, forward_batch))
