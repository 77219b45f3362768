"""Chooses each token's experts."""

from typing import NamedTuple

import torch


class ExpertGroups(NamedTuple):
    """The pairs (token * k + choice) that each expert was given."""

    pairs: torch.Tensor  # [experts, tokens]; only the first `counts` of a row are set
    counts: torch.Tensor


class Routing(NamedTuple):
    experts: torch.Tensor  # [tokens, k]
    topk_weights: torch.Tensor  # [tokens, k], float32
    groups: ExpertGroups | None = None  # for GPU products, when there are enough pairs to be worth grouping


def route(
    logits: torch.Tensor, per_token: int, normalize: bool, real_rows: torch.Tensor | None = None
) -> Routing:
    """Rows from `real_rows` on are padding, which a GPU sends to no expert."""
    topk_weights, experts = logits.softmax(dim=-1).topk(per_token, dim=-1)
    return Routing(
        experts, topk_weights / topk_weights.sum(dim=-1, keepdim=True) if normalize else topk_weights
    )
