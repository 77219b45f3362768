"""Chooses each token's experts."""

from typing import NamedTuple

import torch


class Blocks(NamedTuple):
    """Pairs (token * k + choice) sorted by expert, each expert's run padded to whole blocks."""

    size: int
    pairs: torch.Tensor | None  # padding is the number of pairs; None when block i is just pair i
    experts: torch.Tensor  # each block's expert
    padded_pairs: torch.Tensor | None  # how much of `pairs` is in use


class Routing(NamedTuple):
    experts: torch.Tensor  # [tokens, k]
    mix: torch.Tensor  # [tokens, k], float32
    blocks: Blocks | None = None  # for GPU products


def route(logits: torch.Tensor, per_token: int, normalize: bool) -> Routing:
    mix, experts = logits.softmax(dim=-1).topk(per_token, dim=-1)
    return Routing(experts, mix / mix.sum(dim=-1, keepdim=True) if normalize else mix)
