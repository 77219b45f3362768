"""The inputs of a forward pass, on the device."""

from typing import NamedTuple

import torch

from nibbleflow.kernels.attention.interface import Attend


class ForwardBatch(NamedTuple):
    """One step's input tensors, and the attention function that was planned for it."""

    input_ids: torch.Tensor  # [num_tokens]
    positions: torch.Tensor  # [num_tokens]
    slot_mapping: torch.Tensor  # [num_tokens]: where each key and value goes, as page * PAGE_SIZE + offset
    num_actual_tokens: torch.Tensor  # [1]: later rows pad a graph's batch, and their results may be anything
    attend: Attend
    routed_experts: list[torch.Tensor] | None = None  # if given, each MoE layer adds its [num_tokens, top_k]
