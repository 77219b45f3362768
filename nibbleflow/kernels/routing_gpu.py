"""Softmax with top-k, and the sort by expert that grouped products need. No atomics: the order is fixed."""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.launch_gpu import await_inputs, overlapped
from nibbleflow.kernels.routing import Blocks, Routing
from nibbleflow.kernels.tiles import expert_block


@triton.jit
def _choose(
    logits: tl.tensor,
    experts: tl.tensor,
    mix: tl.tensor,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    K: tl.constexpr,
    K_LANES: tl.constexpr,
    NORMALIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token, lane, choice = tl.program_id(0), tl.arange(0, LANES), tl.arange(0, K_LANES)
    score = tl.load(logits + token * EXPERTS + lane, lane < EXPERTS, -1e30)
    weight = tl.exp(score - tl.max(score))
    total = tl.sum(weight)
    # Non-negative floats order like their bits, and so does NaN: every token gets k distinct, real experts.
    rank = tl.where(lane < EXPERTS, weight.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    chosen, chosen_rank = tl.zeros([K_LANES], tl.int32), tl.zeros([K_LANES], tl.int32)
    for index in tl.static_range(K):
        best = tl.max(rank)
        expert = tl.min(tl.where(rank == best, lane, LANES))
        chosen = tl.where(choice == index, expert, chosen)
        chosen_rank = tl.where(choice == index, best, chosen_rank)
        rank = tl.where(lane == expert, -1, rank)
    chosen_weight = chosen_rank.to(tl.float32, bitcast=True)
    if NORMALIZE:
        total = tl.sum(chosen_weight)
    tl.store(experts + token * K + choice, chosen, choice < K)
    tl.store(mix + token * K + choice, chosen_weight / total, choice < K)


@triton.jit(do_not_specialize=["count", "size"])
def _align(
    experts: tl.tensor,
    pairs: tl.tensor,
    block_experts: tl.tensor,
    padded_pairs: tl.tensor,
    count: int,
    size: int,
    LANES: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program an expert."""
    await_inputs(OVERLAP)
    expert, lane, step = tl.program_id(0), tl.arange(0, LANES), tl.arange(0, CHUNK)
    counts = tl.zeros([LANES], tl.int32)
    for first in range(0, count, CHUNK):
        counts += tl.histogram(tl.load(experts + first + step, first + step < count, 0), LANES)
    counts -= tl.where(lane == 0, tl.cdiv(count, CHUNK) * CHUNK - count, 0)  # the last chunk's filler
    blocks = tl.cdiv(counts, size)
    first_block = tl.sum(tl.where(lane < expert, blocks, 0))
    own_blocks = tl.sum(tl.where(lane == expert, blocks, 0))
    if expert == 0:
        tl.store(padded_pairs, tl.sum(blocks) * size)
    if own_blocks > 0:
        cursor = first_block * size
        for first in range(0, count, CHUNK):
            mine = (tl.load(experts + first + step, first + step < count, -1) == expert).to(tl.int32)
            tl.store(pairs + cursor + tl.cumsum(mine) - 1, first + step, mine == 1)
            cursor += tl.sum(mine)
        filler = cursor + tl.arange(0, 256)
        tl.store(pairs + filler, count, filler < (first_block + own_blocks) * size)
        for first in range(0, own_blocks, 256):
            block = first + tl.arange(0, 256)
            tl.store(block_experts + first_block + block, expert, block < own_blocks)


def align(experts: torch.Tensor, expert_count: int, size: int) -> Blocks:
    count = experts.numel()
    if size == 1:
        return Blocks(1, None, experts.view(-1), None)
    most_blocks = min(count, (count + expert_count * (size - 1)) // size)
    pairs, block_experts, padded_pairs = (experts.new_empty(n) for n in (most_blocks * size, most_blocks, 1))
    lanes = max(32, 1 << (expert_count - 1).bit_length())
    chunk, warps = (512, 4) if count <= 1024 else (4096, 16)
    _align[(expert_count,)](
        experts,
        pairs,
        block_experts,
        padded_pairs,
        count,
        size,
        lanes,
        chunk,
        num_warps=warps,
        **overlapped(),
    )
    return Blocks(size, pairs, block_experts, padded_pairs)


def route(logits: torch.Tensor, per_token: int, normalize: bool) -> Routing:
    tokens, count = logits.shape
    experts = torch.empty(tokens, per_token, dtype=torch.int32, device=logits.device)
    mix = torch.empty(tokens, per_token, dtype=torch.float32, device=logits.device)
    lanes, choice_lanes = (1 << (n - 1).bit_length() for n in (count, per_token))
    _choose[(tokens,)](
        logits, experts, mix, count, lanes, per_token, choice_lanes, normalize, num_warps=1, **overlapped()
    )
    return Routing(experts, mix, align(experts, count, expert_block(tokens * per_token, count)))
