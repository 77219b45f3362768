"""Triton kernels for top-k routing and for grouping pairs by expert. No atomics reorder the pairs."""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.integers import next_power_of_2
from nibbleflow.kernels.launch_gpu import pdl_launch_args, pdl_wait
from nibbleflow.kernels.routing import ExpertGroups, GroupLimit, Routing


@triton.jit
def _topk_softmax(
    logits: tl.tensor,
    experts: tl.tensor,
    topk_weights: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Choose one token's experts. Ties go to the expert with the lowest index."""
    pdl_wait(USE_PDL)
    token = tl.program_id(0)
    lane = tl.arange(0, BLOCK_EXPERTS)
    choice = tl.arange(0, BLOCK_TOP_K)
    logit = tl.load(logits + token * NUM_EXPERTS + lane, lane < NUM_EXPERTS, -1e30)
    weight = tl.exp(logit - tl.max(logit))
    denominator = tl.sum(weight)
    # Non-negative floats order like their bits, and so does NaN: every token gets k distinct, real experts.
    sort_key = tl.where(lane < NUM_EXPERTS, weight.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    topk_ids = tl.zeros([BLOCK_TOP_K], tl.int32)
    topk_keys = tl.zeros([BLOCK_TOP_K], tl.int32)
    for index in tl.static_range(TOP_K):
        max_key = tl.max(sort_key)
        expert = tl.min(tl.where(sort_key == max_key, lane, BLOCK_EXPERTS))
        topk_ids = tl.where(choice == index, expert, topk_ids)
        topk_keys = tl.where(choice == index, max_key, topk_keys)
        sort_key = tl.where(lane == expert, -1, sort_key)
    topk_values = topk_keys.to(tl.float32, bitcast=True)
    if NORMALIZE:
        denominator = tl.sum(topk_values)
    tl.store(experts + token * TOP_K + choice, topk_ids, choice < TOP_K)
    tl.store(topk_weights + token * TOP_K + choice, topk_values / denominator, choice < TOP_K)


@triton.jit
def _argmax(keys: tl.tensor, labels: tl.tensor) -> tl.tensor:
    """Return the lowest of the labels whose key is the largest."""
    return tl.min(tl.where(keys == tl.max(keys), labels, 1 << 30))


@triton.jit
def _topk_in_groups(
    logits: tl.tensor,
    bias: tl.tensor,
    experts: tl.tensor,
    topk_weights: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SCALING: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Choose one token's experts within its best groups. Ties go to the lowest index."""
    pdl_wait(USE_PDL)
    token = tl.program_id(0)
    lane = tl.arange(0, BLOCK_EXPERTS)
    is_real = lane < NUM_EXPERTS
    logit = tl.load(logits + token * NUM_EXPERTS + lane, is_real, -1e30)
    if bias is None:
        score = tl.exp(logit - tl.max(logit))
        score = score / tl.sum(score)
        key = score
    else:
        score = tl.sigmoid(logit)
        key = score + tl.load(bias + lane, is_real, 0.0)
    # Even with NaN scores, every token must get k distinct, real experts.
    key = tl.where(is_real, tl.where(tl.abs(key) < 1e30, key, -1e30), float("-inf"))
    if TOP_GROUPS < NUM_GROUPS:
        group = lane // (NUM_EXPERTS // NUM_GROUPS)
        group_key = tl.full([BLOCK_EXPERTS], float("-inf"), tl.float32)
        for index in tl.static_range(NUM_GROUPS):
            members = tl.where(group == index, key, float("-inf"))
            group_score = tl.max(members)
            if bias is not None:
                group_score += tl.max(tl.where(lane == _argmax(members, lane), float("-inf"), members))
            group_key = tl.where(group == index, group_score, group_key)
        is_allowed = lane < 0
        for _ in tl.static_range(TOP_GROUPS):
            is_best = group == _argmax(group_key, group)
            is_allowed = is_allowed | is_best
            group_key = tl.where(is_best, float("-inf"), group_key)
        key = tl.where(is_allowed, key, float("-inf"))
    choice = tl.arange(0, BLOCK_TOP_K)
    topk_ids = tl.zeros([BLOCK_TOP_K], tl.int32)
    topk_values = tl.zeros([BLOCK_TOP_K], tl.float32)
    for index in tl.static_range(TOP_K):
        expert = _argmax(key, lane)
        topk_ids = tl.where(choice == index, expert, topk_ids)
        topk_values = tl.where(choice == index, tl.sum(tl.where(lane == expert, score, 0.0)), topk_values)
        key = tl.where(lane == expert, float("-inf"), key)
    if NORMALIZE:
        topk_values = topk_values / (tl.sum(topk_values) + 1e-20)
    tl.store(experts + token * TOP_K + choice, topk_ids, choice < TOP_K)
    tl.store(topk_weights + token * TOP_K + choice, topk_values * SCALING, choice < TOP_K)


@triton.jit(do_not_specialize=["num_tokens"])
def _group_by_expert(
    experts: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    real_rows: tl.tensor,
    num_tokens: int,
    TOP_K: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """List one expert's pairs, in token order."""
    num_real_tokens = num_tokens
    if real_rows is not None:
        num_real_tokens = tl.load(real_rows)
    pdl_wait(USE_PDL)
    expert = tl.program_id(0)
    choice = tl.arange(0, BLOCK_TOP_K)[None, :]
    count = 0
    for start in range(0, num_real_tokens, BLOCK_TOKENS):
        token = start + tl.arange(0, BLOCK_TOKENS)[:, None]
        topk_ids = tl.load(experts + token * TOP_K + choice, (token < num_real_tokens) & (choice < TOP_K), -1)
        # A token has at most one pair with this expert.
        pair = tl.max(tl.where(topk_ids == expert, token * TOP_K + choice, -1), axis=1)
        is_routed = (pair >= 0).to(tl.int32)
        tl.store(pairs + expert * num_tokens + count + tl.cumsum(is_routed) - 1, pair, pair >= 0)
        count += tl.sum(is_routed)
    tl.store(counts + expert, count)


def group_by_expert(
    experts: torch.Tensor, num_experts: int, real_rows: torch.Tensor | None = None
) -> ExpertGroups:
    """List each expert's pairs, given `experts` [tokens, top_k]. Rows from `real_rows` on are left out."""
    num_tokens, top_k = experts.shape
    groups = ExpertGroups(experts.new_empty(num_experts, num_tokens), experts.new_empty(num_experts))
    if num_tokens <= 1536:
        block_tokens = 512
        num_warps = 8
    else:
        block_tokens = 2048
        num_warps = 16
    _group_by_expert[(num_experts,)](
        experts,
        groups.pairs,
        groups.counts,
        real_rows,
        num_tokens,
        TOP_K=top_k,
        BLOCK_TOP_K=next_power_of_2(top_k),
        BLOCK_TOKENS=block_tokens,
        num_warps=num_warps,
        **pdl_launch_args(),
    )
    return groups


def route(
    logits: torch.Tensor,
    top_k: int,
    normalize: bool,
    real_rows: torch.Tensor | None = None,
    always_group: bool = False,
) -> Routing:
    """Choose each token's experts as `routing.route` does, and group the pairs by expert if that pays."""
    num_tokens, num_experts = logits.shape
    experts = torch.empty(num_tokens, top_k, dtype=torch.int32, device=logits.device)
    topk_weights = torch.empty(num_tokens, top_k, dtype=torch.float32, device=logits.device)
    _topk_softmax[(num_tokens,)](
        logits,
        experts,
        topk_weights,
        NUM_EXPERTS=num_experts,
        BLOCK_EXPERTS=next_power_of_2(num_experts),
        TOP_K=top_k,
        BLOCK_TOP_K=next_power_of_2(top_k),
        NORMALIZE=normalize,
        num_warps=1,
        **pdl_launch_args(),
    )
    return _grouped(Routing(experts, topk_weights), num_experts, real_rows, always_group)


def route_in_groups(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    limit: GroupLimit,
    top_k: int,
    normalize: bool,
    scaling: float,
    real_rows: torch.Tensor | None = None,
    always_group: bool = False,
) -> Routing:
    """Choose each token's experts as `routing.route_in_groups` does, and group the pairs if that pays."""
    num_tokens, num_experts = logits.shape
    experts = torch.empty(num_tokens, top_k, dtype=torch.int32, device=logits.device)
    topk_weights = torch.empty(num_tokens, top_k, dtype=torch.float32, device=logits.device)
    _topk_in_groups[(num_tokens,)](
        logits,
        bias,
        experts,
        topk_weights,
        NUM_EXPERTS=num_experts,
        BLOCK_EXPERTS=next_power_of_2(num_experts),
        NUM_GROUPS=limit.num_groups,
        TOP_GROUPS=limit.top_groups,
        TOP_K=top_k,
        BLOCK_TOP_K=next_power_of_2(top_k),
        NORMALIZE=normalize,
        SCALING=scaling,
        num_warps=1,
        **pdl_launch_args(),
    )
    return _grouped(Routing(experts, topk_weights), num_experts, real_rows, always_group)


def _grouped(routing: Routing, num_experts: int, real_rows: torch.Tensor | None, always: bool) -> Routing:
    # So few pairs rarely share an expert, and grouping them would cost more than it saves.
    if 2 * routing.experts.numel() <= num_experts and not always:
        return routing
    return routing._replace(groups=group_by_expert(routing.experts, num_experts, real_rows))
