"""Attention over the paged KV cache in torch, which the CPU runs."""

from typing import NamedTuple

import numpy as np
import torch

from nibbleflow.kernels.attention.interface import Attend, AttentionPlan, Spans
from nibbleflow.kernels.attention.window import within_window
from nibbleflow.kernels.rope import PAGE_SIZE, LayerCache
from nibbleflow.kernels.upload import IntArray, expand_counts
from nibbleflow.models.caches import AttentionShape


class _SuffixBucket(NamedTuple):
    """Decode rows whose suffixes are padded to one length."""

    rows: torch.Tensor
    page_index: torch.Tensor  # [rows, kv heads, pages]
    hidden: torch.Tensor  # [rows, 1, 1, tokens]: the padding, and what lies before a window


class _PrefixGroup(NamedTuple):
    """Decode rows that share a prefix."""

    rows: torch.Tensor
    page_index: torch.Tensor  # [kv heads, pages]
    hidden: torch.Tensor | None  # [rows, 1, tokens]: what lies before a window


class TorchAttention:
    """The default CPU attention backend, which reads a prefix once for all the decode rows that share it."""

    def __init__(self, shape: AttentionShape) -> None:
        self._shape = shape
        self._num_kv_heads = shape.kv_heads
        self._scale = shape.scale

    def prepare(self, plan: AttentionPlan, num_decodes: int) -> Attend:
        """Build one step's indices and masks, and return the function that every layer calls."""
        window = self._shape.window
        plan = within_window(plan, window)
        prefix_groups = [self._group(plan, group) for group in range(len(plan.prefixes.lengths))]
        suffix_buckets = self._bucket_suffixes(plan.suffixes)
        chunks = []
        for chunk, length in enumerate(plan.prompts.lengths.tolist()):
            start, end = (num_decodes + plan.prompt_starts[chunk : chunk + 2]).tolist()
            distances = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
            is_seen = (distances >= 0) & (distances < (window or length))
            chunks.append((slice(start, end), self._page_index(plan.prompts.pages_of(chunk)), is_seen))

        def attend(queries: torch.Tensor, cache: LayerCache) -> torch.Tensor:
            out = torch.empty(*queries.shape[:2], self._shape.head_dim)
            if num_decodes:
                out[:num_decodes] = self._decode(queries[:num_decodes], cache, suffix_buckets, prefix_groups)
            for tokens, page_index, is_seen in chunks:
                kv_length = is_seen.shape[1]
                keys, values = self._read(cache, page_index)
                out[tokens] = torch.nn.functional.scaled_dot_product_attention(
                    queries[tokens].transpose(0, 1)[None],
                    keys[None, :, :kv_length],
                    values[None, :, :kv_length],
                    is_seen,
                    scale=self._scale,
                    enable_gqa=True,
                )[0].transpose(0, 1)
            return out

        return attend

    def _read(self, cache: LayerCache, page_index: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return whole keys, and values, as float32 [..., kv heads, tokens, width]."""
        keys = _gather(cache.keys, page_index)
        values = _gather(cache.values, page_index)
        return (torch.cat([values, keys], dim=-1) if self._shape.rope_dim else keys), values

    def _group(self, plan: AttentionPlan, group: int) -> _PrefixGroup:
        rows = plan.members[plan.member_starts[group] : plan.member_starts[group + 1]]
        hidden = None
        if window := self._shape.window:
            length = plan.prefixes.lengths[group]
            first_seen = length + plan.suffixes.lengths[rows, None, None] - window
            hidden = torch.from_numpy(np.arange(length) < first_seen)
        return _PrefixGroup(torch.from_numpy(rows), self._page_index(plan.prefixes.pages_of(group)), hidden)

    def _page_index(self, pages: IntArray) -> torch.Tensor:
        """Return indices [..., kv heads, pages] into a cache that is flattened over pages and heads."""
        kv_heads = np.arange(self._num_kv_heads)[:, None]
        return torch.from_numpy(pages[..., None, :] * self._num_kv_heads + kv_heads)

    def _bucket_suffixes(self, suffixes: Spans) -> list[_SuffixBucket]:
        """Pad suffixes of similar length together, so that one long request does not widen the rest."""
        num_pages = np.diff(suffixes.starts)
        buckets = []
        size_classes = np.ceil(np.log(np.maximum(num_pages, 4)) / np.log(1.5))
        for size_class in np.unique(size_classes):
            rows = np.flatnonzero(size_classes == size_class)
            page_offsets = np.minimum(np.arange(num_pages[rows].max()), num_pages[rows, None] - 1)
            tokens = np.arange(page_offsets.shape[1] * PAGE_SIZE)
            lengths = suffixes.lengths[rows, None, None, None]
            hidden = (tokens >= lengths) | (tokens < lengths - (self._shape.window or lengths))
            page_index = self._page_index(suffixes.pages[suffixes.starts[rows, None] + page_offsets])
            buckets.append(_SuffixBucket(torch.from_numpy(rows), page_index, torch.from_numpy(hidden)))
        return buckets

    def _decode(
        self,
        queries: torch.Tensor,
        cache: LayerCache,
        suffix_buckets: list[_SuffixBucket],
        prefix_groups: list[_PrefixGroup],
    ) -> torch.Tensor:
        """Attend to suffixes and to prefixes separately, and merge the two by their log-sum-exps."""
        queries = (queries * self._scale).unflatten(1, (self._num_kv_heads, -1))
        out = torch.empty(*queries.shape[:-1], self._shape.head_dim)
        lse = torch.empty(*queries.shape[:-1], 1)
        for rows, page_index, hidden in suffix_buckets:
            keys, values = self._read(cache, page_index)
            scores = (queries[rows] @ keys.mT).masked_fill_(hidden, -torch.inf)
            out[rows], lse[rows] = _softmax_with_lse(scores, values)
        for rows, page_index, before_window in prefix_groups:
            keys, values = self._read(cache, page_index)
            scores = queries[rows].transpose(0, 1).flatten(1, 2) @ keys.mT
            if before_window is not None:
                scores.unflatten(1, (len(rows), -1)).masked_fill_(before_window, -torch.inf)
            prefix_out, prefix_lse = _softmax_with_lse(scores, values)
            prefix_out = prefix_out.unflatten(1, (len(rows), -1)).transpose(0, 1)
            prefix_lse = prefix_lse.unflatten(1, (len(rows), -1)).transpose(0, 1)
            out[rows] = torch.lerp(out[rows], prefix_out, (prefix_lse - lse[rows]).sigmoid())
        return out.flatten(1, 2)


class TokenwiseAttention(TorchAttention):
    """The CPU attention backend of deterministic mode.

    It makes one call for each token, whose shapes follow from its position alone, so no batch changes a bit.
    """

    def prepare(self, plan: AttentionPlan, num_decodes: int) -> Attend:
        """List each request's pages, and return the function that every layer calls."""
        member_groups, _ = expand_counts(np.diff(plan.member_starts))
        group_of_row = dict(zip(plan.members.tolist(), member_groups.tolist(), strict=True))
        requests = []  # each one's page index, and how many tokens each of its queries attends to
        for row, length in enumerate(plan.suffixes.lengths.tolist()):
            prefix = (
                plan.prefixes.pages_of(group_of_row[row]) if row in group_of_row else plan.suffixes.pages[:0]
            )
            pages = np.concatenate([prefix, plan.suffixes.pages_of(row)])
            requests.append((self._page_index(pages), [len(prefix) * PAGE_SIZE + length]))
        for chunk, num_tokens in enumerate(np.diff(plan.prompt_starts).tolist()):
            end = int(plan.prompts.lengths[chunk]) + 1
            kv_lengths = list(range(end - num_tokens, end))
            requests.append((self._page_index(plan.prompts.pages_of(chunk)), kv_lengths))

        def attend(queries: torch.Tensor, cache: LayerCache) -> torch.Tensor:
            remaining_queries = iter((queries * self._scale).unflatten(1, (self._num_kv_heads, -1)))
            out = []
            for page_index, kv_lengths in requests:
                keys, values = self._read(cache, page_index)
                for length in kv_lengths:
                    seen = slice(max(length - (self._shape.window or length), 0), length)
                    query = next(remaining_queries).clone()
                    weights = torch.bmm(query, keys[:, seen].mT).softmax(dim=2)
                    out.append(torch.bmm(weights, values[:, seen]))
            return torch.stack(out).flatten(1, 2)

        return attend


def _gather(cache: torch.Tensor, page_index: torch.Tensor) -> torch.Tensor:
    """Return the keys or values at `page_index` as float32 [..., kv heads, tokens, head_dim]."""
    pages = cache.flatten(0, 1).index_select(0, page_index.flatten())
    return pages.view(*page_index.shape[:-1], -1, cache.shape[-1]).float()


def _softmax_with_lse(scores: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the softmax-weighted sum of `values`, and the log-sum-exp of `scores`."""
    weights = scores.softmax(dim=-1)
    out = weights @ values
    lse = scores.amax(dim=-1, keepdim=True) - weights.amax(dim=-1, keepdim=True).log()
    return out, lse
