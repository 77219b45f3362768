"""Attention over the paged KV cache, reading a prefix once for all the decoding rows that share it."""

import numpy as np
import torch

from nibbleflow.kernels.attention.interface import Attend, AttentionPlan, Spans
from nibbleflow.kernels.rope import PAGE_SIZE, LayerCache
from nibbleflow.kernels.upload import Ints, expand_counts


class TorchAttention:
    def __init__(self, kv_heads: int, scale: float) -> None:
        self._kv_heads = kv_heads
        self._scale = scale

    def prepare(self, plan: AttentionPlan, rows: int) -> Attend:
        groups = [
            (torch.from_numpy(plan.members[start:end]), self._index(plan.shared.pages_of(group)))
            for group, (start, end) in enumerate(
                zip(plan.member_starts, plan.member_starts[1:], strict=False)
            )
        ]
        tails = self._tails(plan.own)
        chunks = []
        for chunk, length in enumerate(plan.prompts.lengths.tolist()):
            start, end = (rows + plan.prompt_starts[chunk : chunk + 2]).tolist()
            visible = torch.arange(length) <= torch.arange(length - (end - start), length)[:, None]
            chunks.append((slice(start, end), self._index(plan.prompts.pages_of(chunk)), visible))

        def attend(queries: torch.Tensor, cache: LayerCache) -> torch.Tensor:
            out = torch.empty(queries.shape)
            if rows:
                out[:rows] = self._decode(queries[:rows], cache, tails, groups)
            for tokens, index, visible in chunks:
                keys, values = (_gather(part, index)[None, :, : visible.shape[1]] for part in cache)
                out[tokens] = torch.nn.functional.scaled_dot_product_attention(
                    queries[tokens].transpose(0, 1)[None],
                    keys,
                    values,
                    visible,
                    scale=self._scale,
                    enable_gqa=True,
                )[0].transpose(0, 1)
            return out

        return attend

    def _index(self, pages: Ints) -> torch.Tensor:
        """[..., kv heads, pages] into a cache that is flattened over pages and heads."""
        return torch.from_numpy(pages[..., None, :] * self._kv_heads + np.arange(self._kv_heads)[:, None])

    def _tails(self, own: Spans) -> list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Rows of like length are padded together, so that one long request does not widen the rest."""
        counts = np.diff(own.starts)
        tails = []
        size_class = np.ceil(np.log(np.maximum(counts, 4)) / np.log(1.5))
        for rows in (np.flatnonzero(size_class == value) for value in np.unique(size_class)):
            place = np.minimum(np.arange(counts[rows].max()), counts[rows, None] - 1)
            unseen = np.arange(place.shape[1] * PAGE_SIZE) >= own.lengths[rows, None, None, None]
            index = self._index(own.pages[own.starts[rows, None] + place])
            tails.append((torch.from_numpy(rows), index, torch.from_numpy(unseen)))
        return tails

    def _decode(
        self,
        queries: torch.Tensor,
        cache: LayerCache,
        tails: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]],
        groups: list[tuple[torch.Tensor, torch.Tensor]],
    ) -> torch.Tensor:
        queries = (queries * self._scale).unflatten(1, (self._kv_heads, -1))
        out = torch.empty(queries.shape)
        log_mass = torch.empty(*queries.shape[:-1], 1)
        for rows, index, unseen in tails:
            scores = (queries[rows] @ _gather(cache.keys, index).mT).masked_fill_(unseen, -torch.inf)
            out[rows], log_mass[rows] = _weigh(scores, _gather(cache.values, index))
        for rows, index in groups:
            scores = queries[rows].transpose(0, 1).flatten(1, 2) @ _gather(cache.keys, index).mT
            shared, shared_mass = (
                part.unflatten(1, (len(rows), -1)).transpose(0, 1)
                for part in _weigh(scores, _gather(cache.values, index))
            )
            out[rows] = torch.lerp(out[rows], shared, (shared_mass - log_mass[rows]).sigmoid())
        return out.flatten(1, 2)


class TokenwiseAttention(TorchAttention):
    """One call for each token, whose shapes follow from its position alone, so no batch can change a bit."""

    def prepare(self, plan: AttentionPlan, rows: int) -> Attend:
        prefix_of = dict(
            zip(plan.members.tolist(), expand_counts(np.diff(plan.member_starts))[0].tolist(), strict=True)
        )
        requests = []  # each one's pages, and how many tokens each of its queries sees
        for row, length in enumerate(plan.own.lengths.tolist()):
            prefix = plan.shared.pages_of(prefix_of[row]) if row in prefix_of else plan.own.pages[:0]
            pages = np.concatenate([prefix, plan.own.pages_of(row)])
            requests.append((self._index(pages), [len(prefix) * PAGE_SIZE + length]))
        for chunk, new in enumerate(np.diff(plan.prompt_starts).tolist()):
            end = int(plan.prompts.lengths[chunk]) + 1
            requests.append((self._index(plan.prompts.pages_of(chunk)), [*range(end - new, end)]))

        def attend(queries: torch.Tensor, cache: LayerCache) -> torch.Tensor:
            unanswered = iter((queries * self._scale).unflatten(1, (self._kv_heads, -1)))
            out = []
            for index, lengths in requests:
                keys = _gather(cache.keys, index).mT
                values = _gather(cache.values, index)
                for length in lengths:
                    weights = torch.bmm(next(unanswered).clone(), keys[:, :, :length]).softmax(dim=2)
                    out.append(torch.bmm(weights, values[:, :length]))
            return torch.stack(out).flatten(1, 2)

        return attend


def _gather(cache: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    pages = cache.flatten(0, 1).index_select(0, index.flatten())
    return pages.view(*index.shape[:-1], -1, cache.shape[-1]).float()


def _weigh(scores: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The softmax-weighted values, and the log of the softmax's denominator."""
    weights = scores.softmax(dim=-1)
    return weights @ values, scores.amax(dim=-1, keepdim=True) - weights.amax(dim=-1, keepdim=True).log()
