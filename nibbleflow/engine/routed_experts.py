"""Records the experts that each token is routed to, so that a trainer can replay the same routing."""

import numpy as np
import torch
from numpy.typing import NDArray

from nibbleflow.engine.memory.saver import MemorySaver
from nibbleflow.engine.options import KV_CACHE, EngineOptions
from nibbleflow.kernels.rope import PAGE_SIZE
from nibbleflow.kernels.upload import IntArray
from nibbleflow.models.architecture import Architecture


class RoutedExperts:
    """Each cached token's experts. They are kept by KV slot, so a shared prefix has them too."""

    def __init__(self, model: Architecture, num_pages: int, memory: MemorySaver) -> None:
        (top_k,) = {moe.top_k for moe in model.moe_layers.values()}
        self.row_shape = (len(model.layers), top_k)
        self._sparse_layers = list(model.moe_layers)
        page_bytes = PAGE_SIZE * recorded_bytes_per_token(model)
        raw = memory.zeros(KV_CACHE, num_pages * page_bytes, kept=[range(page_bytes)])  # the scratch page
        self._by_slot = raw.view(torch.int32).view(num_pages * PAGE_SIZE, len(self._sparse_layers), -1)

    def record(self, slots: torch.Tensor, experts_by_layer: list[torch.Tensor]) -> None:
        """Store a step's choices, which are [num_tokens, top_k] for each layer that has experts."""
        self._by_slot.index_copy_(0, slots.long(), torch.stack(experts_by_layer, dim=1).int())

    def read(self, slots: IntArray) -> NDArray[np.int32]:
        """Return [len(slots), layers, top_k], with zeros for dense layers. This waits for the device."""
        rows = np.zeros((len(slots), *self.row_shape), np.int32)
        index = torch.from_numpy(slots).to(self._by_slot.device, torch.int64)
        rows[:, self._sparse_layers] = self._by_slot[index].cpu().numpy()
        return rows


def recorded_bytes_per_token(model: Architecture) -> int:
    """Return the memory that the record takes for each token of the KV cache."""
    return 4 * sum(moe.top_k for moe in model.moe_layers.values())


def make_record(
    model: Architecture, options: EngineOptions, num_pages: int, memory: MemorySaver
) -> RoutedExperts | None:
    """Allocate the record if the options ask for one."""
    return RoutedExperts(model, num_pages, memory) if options.enable_return_routed_experts else None
