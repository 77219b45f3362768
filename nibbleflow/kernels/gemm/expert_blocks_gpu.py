"""Lays the experts' pairs out in whole blocks, as Humming's GEMM for experts reads them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.integers import ceil_div, next_power_of_2
from nibbleflow.kernels.routing import ExpertGroups


class ExpertBlocks(NamedTuple):
    """Blocks of pairs that each belong to one expert. The fields have the names of Humming's arguments."""

    sorted_ids: torch.Tensor  # the pairs; an expert's last block is padded with the number of all pairs
    expert_ids: torch.Tensor  # for each block
    num_tokens_padded: torch.Tensor  # [1]: the entries of `sorted_ids` that are set


@triton.jit(do_not_specialize=["num_pairs", "capacity"])
def _expert_blocks(
    pairs: tl.tensor,
    counts: tl.tensor,
    sorted_ids: tl.tensor,
    expert_ids: tl.tensor,
    num_tokens_padded: tl.tensor,
    num_pairs: int,
    capacity: int,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Write one expert's blocks."""
    expert = tl.program_id(0)
    earlier = tl.arange(0, BLOCK_EXPERTS)
    first_block = tl.sum(tl.cdiv(tl.load(counts + earlier, earlier < expert, 0), BLOCK_M))
    count = tl.load(counts + expert)
    padded_count = tl.cdiv(count, BLOCK_M) * BLOCK_M
    for start in range(0, padded_count, LANES):
        row = start + tl.arange(0, LANES)
        pair = tl.load(pairs + expert * capacity + row, row < count, num_pairs)
        tl.store(sorted_ids + first_block * BLOCK_M + row, pair, row < padded_count)
        tl.store(expert_ids + first_block + row // BLOCK_M, expert, (row < count) & (row % BLOCK_M == 0))
    if expert == tl.num_programs(0) - 1:
        tl.store(num_tokens_padded, first_block * BLOCK_M + padded_count)


def expert_blocks(groups: ExpertGroups, num_pairs: int, block_m: int) -> ExpertBlocks:
    """Arrange the grouped pairs in blocks of `block_m`, without waiting for the device."""
    num_experts, capacity = groups.pairs.shape
    max_blocks = min(num_pairs, ceil_div(num_pairs, block_m) + num_experts)
    new_empty = groups.pairs.new_empty
    blocks = ExpertBlocks(new_empty(max_blocks * block_m), new_empty(max_blocks), new_empty(1))
    _expert_blocks[(num_experts,)](
        *groups,
        *blocks,
        num_pairs,
        capacity,
        BLOCK_EXPERTS=next_power_of_2(num_experts),
        BLOCK_M=block_m,
        LANES=256,
    )
    return blocks
