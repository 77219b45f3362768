"""The memory of the states that gated delta nets keep, which has a slot for each request and snapshot."""

import math

import torch

from nibbleflow.engine.memory.saver import MemorySaver
from nibbleflow.engine.options import KV_CACHE
from nibbleflow.kernels.delta_net import LayerState
from nibbleflow.models.architecture import Architecture
from nibbleflow.models.sharding import Rank


def allocate_states(
    model: Architecture, rank: Rank, num_slots: int, dtype: torch.dtype, memory: MemorySaver
) -> dict[int, LayerState]:
    """Allocate each such layer's states. `dtype` is that of the activations."""

    def zeros(shape: tuple[int, ...], element_type: torch.dtype) -> torch.Tensor:
        raw = memory.zeros(KV_CACHE, num_slots * math.prod(shape) * element_type.itemsize)
        return raw.view(element_type).view(num_slots, *shape)

    return {
        index: LayerState(zeros(shape.conv, dtype), zeros(shape.recurrent, torch.float32))
        for index, shape in model.state_caches(rank).items()
    }


def bytes_per_state(model: Architecture, rank: Rank, dtype: torch.dtype) -> int:
    """Return the size of one slot in all layers."""
    return sum(
        math.prod(shape.conv) * dtype.itemsize + math.prod(shape.recurrent) * torch.float32.itemsize
        for shape in model.state_caches(rank).values()
    )
