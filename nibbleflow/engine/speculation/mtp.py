"""Drafts with the model's own layer for multi-token prediction (MTP)."""

from collections.abc import Callable

import numpy as np
import torch

from nibbleflow.engine.batch import ModelInputs, as_lists, build_draft_inputs
from nibbleflow.engine.layers.forward_batch import ForwardBatch
from nibbleflow.engine.layers.mtp import MtpLayer
from nibbleflow.engine.requests import RequestTable
from nibbleflow.engine.sampler import Sampler
from nibbleflow.engine.speculation.drafter import NO_ROW
from nibbleflow.kernels.sampling import noise_keys
from nibbleflow.kernels.upload import IntArray, padded


class MtpDrafter:
    """Keeps the MTP layer's KV cache in step with the model's, and runs the layer ahead on its own guesses.

    At each position the layer reads the model's hidden state and the next token, and predicts the one after.
    """

    reads_last_step = True

    def __init__(
        self, layer: MtpLayer, sampler: Sampler, prepare_inputs: Callable[[ModelInputs], ForwardBatch]
    ) -> None:
        self._layer = layer
        self._tp_group = layer.model.tp_group
        self._sampler = sampler
        self._prepare_inputs = prepare_inputs
        self._hidden_states = torch.empty(0)  # the layer's latest output
        self.last_forward: tuple[ForwardBatch, torch.Tensor] | None = None  # the model's inputs and output

    def follow_step(self, next_ids: IntArray | None = None) -> None:
        """Run the layer on the step that was just launched. Only rank 0 has `next_ids`."""
        if notify_followers := self._tp_group.notify_followers:
            notify_followers("mtp")
        assert self.last_forward is not None
        forward_batch, hidden_states = self.last_forward
        if next_ids is None:
            token_ids = torch.empty_like(forward_batch.input_ids)
        else:
            uploaded = self._sampler.to_device(padded(next_ids, len(hidden_states)))
            token_ids = self._sampler.resolve_placeholders(uploaded)
        forward_batch = forward_batch._replace(input_ids=self._tp_group.broadcast(token_ids))
        self._hidden_states = self._layer.forward(hidden_states, forward_batch)

    def run_ahead(self, inputs: ModelInputs, rows: list[int]) -> None:
        """Run the layer on drafts, with these rows of its own last output in place of the model's."""
        if notify_followers := self._tp_group.notify_followers:
            notify_followers("draft", inputs=as_lists(inputs), rows=rows)
        forward_batch = self._prepare_inputs(inputs)
        self._hidden_states = self._layer.forward(self._hidden_states[rows], forward_batch)

    def draft(
        self, table: RequestTable, slots: IntArray, max_counts: IntArray, last_rows: IntArray
    ) -> list[IntArray]:
        """Draft a token at a time. Each is sampled with the noise that will verify it, so most agree."""
        counts = np.where(last_rows == NO_ROW, 0, max_counts)
        drafts = np.zeros((len(slots), counts.max()), np.int64)
        rows = last_rows.copy()
        for depth in range(counts.max()):
            active = np.flatnonzero(counts > depth)
            active_slots = slots[active]
            positions = table.num_tokens[active_slots] + depth
            if depth:
                inputs = build_draft_inputs(table, active_slots, positions - 2, drafts[active, depth - 1])
                self.run_ahead(inputs, rows[active].tolist())
                rows[active] = np.arange(len(active))
            drafts[active, depth] = self._sampler.guess(
                self._hidden_states[rows[active].tolist()],
                table.temperature[active_slots],
                noise_keys(table.seed[active_slots], positions),
            )
        return [draft[:count] for draft, count in zip(drafts, counts, strict=True)]
