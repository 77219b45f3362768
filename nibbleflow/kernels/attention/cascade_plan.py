"""The split-KV plan of cascade attention, which divides shared prefixes into work items of even size."""

from typing import NamedTuple

import numpy as np

from nibbleflow.kernels.attention.interface import AttentionPlan
from nibbleflow.kernels.rope import PAGE_SIZE
from nibbleflow.kernels.upload import IntArray, expand_counts, offsets_of, padded

MAX_SPLITS = 16  # a row merges its partial results one after another
MIN_ITEM_PAGES = 8
MIN_SPREAD_ITEM_PAGES = 2
LONG_SUFFIX_PAGES = 32
TILE_START_PAGES = 28  # a tile takes as long to begin and to end as to read so many pages
SUFFIX_PAGE_COST = 0.8  # the time for which a suffix's page holds an SM, where a tile's page takes 1
# An item's fields are: first member, members, first page, tokens, index among a row's partial results, and
# its first token's position, counted from the start of a member's whole suffix.
ITEM_FIELDS = 6
# A row's fields are: the first page and the tokens that it reads alone, first partial result, partial
# results, and the tokens of its whole suffix.
ROW_FIELDS = 5


class CascadePlan(NamedTuple):
    """The tables that the cascade kernels read.

    A work item is one tile of rows against one run of pages. It gives each of its rows a partial result.
    """

    counts: IntArray  # of the items, and of the SMs that run them if the GPU is divided
    items: IntArray
    members: IntArray  # the decode rows that the items refer to
    row_table: IntArray
    pages: IntArray


def max_items(num_decodes: int, target_items: int) -> int:
    """Return an upper bound on the work items of a plan."""
    return 2 * num_decodes + target_items


def max_partials(num_decodes: int, target_items: int, tile_rows: int) -> int:
    """Return an upper bound on the partial results of a plan."""
    return 2 * num_decodes + target_items * tile_rows


def plan_cascade(
    plan: AttentionPlan,
    num_decodes: int,
    tile_rows: int,
    target_items: int,
    spreads: bool = False,
    divided_heads: int = 0,
) -> CascadePlan:
    """Split shared prefixes and long suffixes into work items, of which `target_items` would fill the GPU.

    If it `spreads` a few rows over the GPU, every suffix is split, and no row reads anything alone.
    With `divided_heads`, an item takes an SM for each of so many KV heads, and suffixes take the others.
    Every array but `pages` has a length fixed by `num_decodes`.
    """
    suffixes = plan.suffixes
    prefixes = plan.prefixes
    suffix_pages = np.diff(suffixes.starts)
    # One program reads each row's suffix, so a suffix that would outlast the others is split like a prefix.
    long_threshold = 0 if spreads else max(LONG_SUFFIX_PAGES, 2 * len(suffixes.pages) // target_items)
    long_rows = np.flatnonzero(suffix_pages > long_threshold)
    row_table = np.zeros((num_decodes, ROW_FIELDS), np.int32)
    real_rows = row_table[: len(suffix_pages)]
    real_rows[:, 0] = suffixes.starts[:-1]
    real_rows[:, 1] = suffixes.lengths
    real_rows[:, 4] = suffixes.lengths
    if not len(long_rows) and not len(plan.members):
        zeros = np.zeros(max_items(num_decodes, target_items) * ITEM_FIELDS, np.int32)
        return CascadePlan(zeros[:2], zeros, zeros[: 2 * num_decodes], row_table, suffixes.pages)

    # The spans to split are the prefixes, and then each long suffix, which otherwise keeps its last page.
    moved_pages = suffix_pages[long_rows] - (0 if spreads else 1)
    moved_tokens = np.minimum(moved_pages * PAGE_SIZE, suffixes.lengths[long_rows])
    real_rows[long_rows, 0] += moved_pages
    real_rows[long_rows, 1] -= moved_tokens
    members = np.concatenate([plan.members, long_rows])
    span_rows = np.concatenate([np.diff(plan.member_starts), np.ones_like(long_rows)])
    first_page = np.concatenate([len(suffixes.pages) + prefixes.starts[:-1], suffixes.starts[long_rows]])
    span_pages = np.concatenate([np.diff(prefixes.starts), moved_pages])
    span_tokens = np.concatenate([prefixes.lengths, moved_tokens])
    first_position = np.concatenate([-prefixes.lengths, np.zeros_like(long_rows)])

    # -(-a // b) divides, rounding up.
    num_tiles = -(-span_rows // tile_rows)
    parallel_items = target_items
    if divided_heads:
        item_work = int(num_tiles @ (span_pages + TILE_START_PAGES))
        suffix_work = SUFFIX_PAGE_COST * (len(suffixes.pages) - int(moved_pages.sum()))
        parallel_items = max(1, round(target_items * item_work / (item_work + suffix_work)))
    target_pages = max(
        MIN_SPREAD_ITEM_PAGES if spreads else MIN_ITEM_PAGES,
        -(-int(num_tiles @ span_pages) // parallel_items),
    )
    item_pages = -(-span_pages // np.clip(span_pages // target_pages, 1, MAX_SPLITS))
    num_splits = -(-span_pages // item_pages)

    prefix_splits = np.zeros(num_decodes, np.int64)
    prefix_splits[plan.members] = np.repeat(num_splits, span_rows)[: len(plan.members)]
    row_table[:, 3] = prefix_splits
    row_table[long_rows, 3] += num_splits[len(prefixes.lengths) :]
    row_table[:, 2] = offsets_of(row_table[:, 3])[:-1]
    first_partial = np.concatenate([np.zeros_like(prefixes.lengths), prefix_splits[long_rows]])

    span, index_in_span = expand_counts(num_tiles * num_splits)
    split, tile = np.divmod(index_in_span, num_tiles[span])
    item_tokens = item_pages[span] * PAGE_SIZE
    columns = [
        offsets_of(span_rows)[span] + tile * tile_rows,
        np.minimum(tile_rows, span_rows[span] - tile * tile_rows),
        first_page[span] + split * item_pages[span],
        np.minimum(item_tokens, span_tokens[span] - split * item_tokens),
        first_partial[span] + split,
        first_position[span] + split * item_tokens,
    ]
    num_rounds = max(1, round(len(span) / parallel_items))
    num_programs = divided_heads * min(-(-len(span) // num_rounds), target_items)
    return CascadePlan(
        counts=np.array([len(span), num_programs]),
        items=padded(np.stack(columns, axis=1), max_items(num_decodes, target_items)),
        members=padded(members, 2 * num_decodes),
        row_table=row_table,
        pages=np.concatenate([suffixes.pages, prefixes.pages]),
    )
