"""Top-k routing for a mixture of experts. A pair is one token with one of its experts."""

from typing import NamedTuple

import torch


class ExpertGroups(NamedTuple):
    """The pairs that were routed to each expert, numbered token * top_k + choice."""

    pairs: torch.Tensor  # [experts, tokens]; only the first `counts` of a row are set
    counts: torch.Tensor  # [experts]


class Routing(NamedTuple):
    """Each token's experts and their weights."""

    experts: torch.Tensor  # [tokens, top_k]
    topk_weights: torch.Tensor  # [tokens, top_k], float32
    groups: ExpertGroups | None = None  # for GPU GEMMs, when there are enough pairs to be worth grouping


def route(
    logits: torch.Tensor, top_k: int, normalize: bool, real_rows: torch.Tensor | None = None
) -> Routing:
    """Choose each token's `top_k` experts from the softmax of the router's `logits` [tokens, experts].

    Rows from `real_rows` on are padding. The GPU kernel sends them to no expert; here it is ignored.
    """
    topk_weights, experts = logits.softmax(dim=-1).topk(top_k, dim=-1)
    if normalize:
        topk_weights = topk_weights / topk_weights.sum(dim=-1, keepdim=True)
    return Routing(experts, topk_weights)


class GroupLimit(NamedTuple):
    """A token may use only the experts of its best groups, which are judged by their two best experts."""

    num_groups: int
    top_groups: int


def route_by_sigmoid(
    logits: torch.Tensor,
    bias: torch.Tensor,
    limit: GroupLimit,
    top_k: int,
    normalize: bool,
    scaling: float,
    real_rows: torch.Tensor | None = None,
) -> Routing:
    """Choose experts as DeepSeek-V3 does. The `bias` [experts] sways the choice, but not the weights."""
    scores = 1 / logits.neg().exp_().add_(1)  # torch's own sigmoid rounds by an element's place in the batch
    grouped = (scores + bias).unflatten(1, (limit.num_groups, -1))
    best_groups = grouped.topk(2).values.sum(dim=2).topk(limit.top_groups).indices
    is_allowed = torch.zeros(grouped.shape[:2], dtype=torch.bool).scatter_(1, best_groups, True)
    experts = grouped.where(is_allowed[..., None], -torch.inf).flatten(1).topk(top_k).indices
    topk_weights = scores.gather(1, experts)
    if normalize:
        topk_weights = topk_weights / (topk_weights.sum(dim=-1, keepdim=True) + 1e-20)
    return Routing(experts, topk_weights * scaling)
