"""The form in which every source of weights, be it files or a trainer, hands them to the image writer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from nibbleflow.formats.quantization import Quantization

ExpertIndex = slice | list[int]  # slice(None) is all of them, and also stands for a matrix without experts


class Stack(NamedTuple):
    """Tensors of one dtype and shape, as a checkpoint would store them."""

    names: list[str]
    values: torch.Tensor  # [len(names), *shape]


class Part(NamedTuple):
    """An unsharded part of a parameter, such as the k_proj of a fused qkv, for some of its experts."""

    part_index: int
    rows: slice  # where it goes among the rows that this rank holds
    experts: ExpertIndex
    format: Quantization | None  # of its module's weight
    stacks: list[Stack]  # one, or those that the format's `suffixes` name

    @property
    def is_quantized(self) -> bool:
        return len(self.stacks) > 1


def list_experts(experts: ExpertIndex, num_experts: int) -> Sequence[int]:
    """Spell out an index into a parameter's experts. A matrix without experts counts as expert 0."""
    return range(num_experts or 1)[experts] if isinstance(experts, slice) else experts


def index_experts(experts: list[int], num_experts: int) -> ExpertIndex:
    """Turn sorted experts into an index. A slice is preferred, because a list must be copied to the GPU."""
    if len(experts) == (num_experts or 1):
        return slice(None)
    is_consecutive = experts[-1] - experts[0] + 1 == len(experts)
    return slice(experts[0], experts[-1] + 1) if is_consecutive else experts
