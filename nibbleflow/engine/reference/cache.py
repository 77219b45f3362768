"""Handles transformers' caches without knowing what a family keeps in them."""

from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

Cache = Any  # whatever a model returns as its cache
SPARE_TOKENS = 64


class GrowingLayer(DynamicLayer):  # type: ignore[misc]
    """A full-attention layer with room to append. transformers' own copies all its keys at every token."""

    keys: torch.Tensor
    values: torch.Tensor
    _buffers: list[torch.Tensor]  # of the keys and the values, which are views of their starts

    def __init__(self, layer: DynamicLayer) -> None:
        self.__dict__.update(vars(layer))
        self._buffers = []

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Append keys and values [rows, heads, tokens, width], and return all of them."""
        keys = self.keys
        values = self.values
        start = keys.shape[-2]
        end = start + key_states.shape[-2]
        buffers = self._buffers
        if not buffers or buffers[0].data_ptr() != keys.data_ptr() or buffers[0].shape[-2] < end:
            buffers = [_with_room(states, end + SPARE_TOKENS) for states in (keys, values)]
            self._buffers = buffers
        buffers[0][..., start:end, :] = key_states
        buffers[1][..., start:end, :] = value_states
        self.keys = buffers[0][..., :end, :]
        self.values = buffers[1][..., :end, :]
        return self.keys, self.values

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        """Keep these rows, each with its room."""
        if not self._buffers:
            super().reorder_cache(beam_idx)
            return
        length = self.get_seq_length()
        self._buffers = [buffer.index_select(0, beam_idx) for buffer in self._buffers]
        self.keys = self._buffers[0][..., :length, :]
        self.values = self._buffers[1][..., :length, :]


def make_growable(cache: Cache) -> None:
    """Replace the plain full-attention layers of a cache that a first pass has filled."""
    layers = getattr(cache, "layers", [])
    for index, layer in enumerate(layers):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layers[index] = GrowingLayer(layer)


def cache_bytes(cache: Cache) -> int:
    """Add up the sizes of the tensors in a cache."""
    total = 0
    seen = set()
    pending = [cache]
    while pending:
        entry = pending.pop()
        if id(entry) in seen:
            continue
        seen.add(id(entry))
        if isinstance(entry, torch.Tensor):
            total += entry.nbytes
        elif isinstance(entry, dict):
            pending += entry.values()
        elif isinstance(entry, list | tuple):
            pending += entry
        elif not isinstance(entry, type):
            pending += getattr(entry, "__dict__", {}).values()
    return total


def _with_room(states: torch.Tensor, num_tokens: int) -> torch.Tensor:
    buffer = states.new_empty(*states.shape[:-2], num_tokens, states.shape[-1])
    buffer[..., : states.shape[-2], :] = states
    return buffer
