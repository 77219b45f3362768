"""The inputs of a forward pass, on the device."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from nibbleflow.kernels.attention.interface import Attend
from nibbleflow.kernels.delta_net import LayerState, Runs
from nibbleflow.kernels.rope import LayerCache
from nibbleflow.models.caches import AttentionShape


class ForwardBatch(NamedTuple):
    """One step's input tensors, the attention functions that were planned for it, and the caches."""

    input_ids: torch.Tensor  # [num_tokens]
    positions: torch.Tensor  # [num_tokens]
    slot_mapping: torch.Tensor  # [num_tokens]: where each key and value goes, as page * PAGE_SIZE + offset
    num_actual_tokens: torch.Tensor  # [1]: later rows pad a graph's batch, and their results may be anything
    attend: Mapping[AttentionShape, Attend]
    kv_caches: Mapping[int, LayerCache]  # by the index of their layer
    runs: Runs
    states: Mapping[int, LayerState]  # by the index of their layer
    routed_experts: list[torch.Tensor] | None = None  # if given, each MoE layer adds its [num_tokens, top_k]
