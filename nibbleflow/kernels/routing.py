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
