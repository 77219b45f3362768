"""Top-k routing for a mixture of experts. A pair is one token with one of its experts."""

from typing import NamedTuple

import torch

from nibbleflow.kernels.activation import deterministic_sigmoid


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
    """A token may use only the experts of its best groups."""

    num_groups: int
    top_groups: int


def route_in_groups(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    limit: GroupLimit,
    top_k: int,
    normalize: bool,
    scaling: float,
    real_rows: torch.Tensor | None = None,
) -> Routing:
    """Choose experts as DeepSeek does.

    With a `bias` [experts], which sways the choice but not the weights, the scores are sigmoids and a group
    is judged by its two best. Without one they are a softmax, and a group is judged by its best.
    """
    if bias is None:
        scores = logits.softmax(dim=1)
        grouped = scores.unflatten(1, (limit.num_groups, -1))
        group_scores = grouped.amax(dim=2)
    else:
        scores = deterministic_sigmoid(logits)
        grouped = (scores + bias).unflatten(1, (limit.num_groups, -1))
        group_scores = grouped.topk(2).values.sum(dim=2)
    best_groups = group_scores.topk(limit.top_groups).indices
    is_allowed = torch.zeros(grouped.shape[:2], dtype=torch.bool).scatter_(1, best_groups, True)
    experts = grouped.where(is_allowed[..., None], -torch.inf).flatten(1).topk(top_k).indices
    topk_weights = scores.gather(1, experts)
    if normalize:
        topk_weights = topk_weights / (topk_weights.sum(dim=-1, keepdim=True) + 1e-20)
    return Routing(experts, topk_weights * scaling)
