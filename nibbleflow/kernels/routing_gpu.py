"""Softmax with top-k, and each expert's list of pairs. No atomics: the order is fixed."""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.launch_gpu import await_inputs, overlapped
from nibbleflow.kernels.routing import ExpertGroups, Routing


@triton.jit
def _choose(
    logits: tl.tensor,
    experts: tl.tensor,
    topk_weights: tl.tensor,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    K: tl.constexpr,
    K_LANES: tl.constexpr,
    NORMALIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token = tl.program_id(0)
    lane = tl.arange(0, LANES)
    choice = tl.arange(0, K_LANES)
    score = tl.load(logits + token * EXPERTS + lane, lane < EXPERTS, -1e30)
    weight = tl.exp(score - tl.max(score))
    total = tl.sum(weight)
    # Non-negative floats order like their bits, and so does NaN: every token gets k distinct, real experts.
    rank = tl.where(lane < EXPERTS, weight.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    chosen = tl.zeros([K_LANES], tl.int32)
    chosen_rank = tl.zeros([K_LANES], tl.int32)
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
    tl.store(topk_weights + token * K + choice, chosen_weight / total, choice < K)


@triton.jit(do_not_specialize=["tokens"])
def _collect(
    experts: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    real_rows: tl.tensor,
    tokens: int,
    K: tl.constexpr,
    K_LANES: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program an expert."""
    real = tokens
    if real_rows is not None:
        real = tl.load(real_rows)
    await_inputs(OVERLAP)
    expert = tl.program_id(0)
    choice = tl.arange(0, K_LANES)[None, :]
    count = 0
    for first in range(0, real, CHUNK):
        token = first + tl.arange(0, CHUNK)[:, None]
        chosen = tl.load(experts + token * K + choice, (token < real) & (choice < K), -1)
        pair = tl.max(tl.where(chosen == expert, token * K + choice, -1), axis=1)  # a token has at most one
        mine = (pair >= 0).to(tl.int32)
        tl.store(pairs + expert * tokens + count + tl.cumsum(mine) - 1, pair, pair >= 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


def group(experts: torch.Tensor, expert_count: int, real_rows: torch.Tensor | None = None) -> ExpertGroups:
    tokens, per_token = experts.shape
    groups = ExpertGroups(experts.new_empty(expert_count, tokens), experts.new_empty(expert_count))
    chunk, warps = (512, 8) if tokens <= 1536 else (2048, 16)
    lanes = 1 << (per_token - 1).bit_length()
    _collect[(expert_count,)](
        experts, *groups, real_rows, tokens, per_token, lanes, chunk, num_warps=warps, **overlapped()
    )
    return groups


def route(
    logits: torch.Tensor,
    per_token: int,
    normalize: bool,
    real_rows: torch.Tensor | None = None,
    always_group: bool = False,
) -> Routing:
    tokens, count = logits.shape
    experts = torch.empty(tokens, per_token, dtype=torch.int32, device=logits.device)
    topk_weights = torch.empty(tokens, per_token, dtype=torch.float32, device=logits.device)
    lanes, choice_lanes = (1 << (n - 1).bit_length() for n in (count, per_token))
    _choose[(tokens,)](
        logits,
        experts,
        topk_weights,
        count,
        lanes,
        per_token,
        choice_lanes,
        normalize,
        num_warps=1,
        **overlapped(),
    )
    # So few pairs rarely share an expert, and grouping them would cost more than it saves.
    is_few = 2 * experts.numel() <= count and not always_group
    return Routing(experts, topk_weights, None if is_few else group(experts, count, real_rows))
