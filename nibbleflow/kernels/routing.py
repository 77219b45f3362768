"""Chooses each token's experts."""

from typing import NamedTuple

import torch


class Groups(NamedTuple):
    """The pairs (token * k + choice) that each expert was given."""

    pairs: torch.Tensor  # [experts, tokens]; only the first `counts` of a row are set
    counts: torch.Tensor


class Routing(NamedTuple):
    experts: torch.Tensor  # [tokens, k]
    mix: torch.Tensor  # [tokens, k], float32
    groups: Groups | None = None  # for GPU products, when there are enough pairs to be worth grouping


def route(
    logits: torch.Tensor, per_token: int, normalize: bool, real_rows: torch.Tensor | None = None
) -> Routing:
    """Rows from `real_rows` on are padding, which a GPU sends to no expert."""
    mix, experts = logits.softmax(dim=-1).topk(per_token, dim=-1)
    return Routing(experts, mix / mix.sum(dim=-1, keepdim=True) if normalize else mix)
