"""Lists the jobs of attention in a fixed order. A job is some tokens against one stretch of pages."""

from typing import NamedTuple

import numpy as np

from nibbleflow.kernels.attention.interface import AttentionPlan
from nibbleflow.kernels.rope import PAGE_SIZE
from nibbleflow.kernels.upload import Ints, expand_counts, padded

# First member, members, first page, tokens that the last one sees, first borrowed page, borrowed pages,
# and the mode.
JOB_FIELDS = 7
WHOLE, PREFIX, REST = 0, 1, 2  # modes: a PREFIX job saves its state, and REST jobs carry on from there


class Jobs(NamedTuple):
    tile_count: Ints
    tiles: Ints  # shared prefixes and chunks of prompts
    tail_count: Ints
    tails: Ints  # one for each decoding row
    members: Ints
    pages: Ints


def list_jobs(plan: AttentionPlan, rows: int, tile_rows: int, block_pages: int) -> Jobs:
    """Without prompts, every array but `pages` has a length fixed by `rows`."""
    own = plan.own
    shared = plan.shared
    prompts = plan.prompts
    sizes = np.diff(plan.member_starts)
    chunks = np.diff(plan.prompt_starts)
    # A prefix is cut back to whole blocks, and each of its rows borrows the pages that are left over.
    blocked, left_over = np.divmod(np.diff(shared.starts), block_pages)
    prefix_page = len(own.pages) + shared.starts[:-1]
    blocked = blocked * block_pages

    tails = np.zeros((len(own.lengths), JOB_FIELDS), np.int32)
    group = expand_counts(sizes)[0]
    tails[:, :4] = _table(rows + np.arange(len(tails)), 1, own.starts[:-1], own.lengths)
    tails[plan.members, 3] += left_over[group] * PAGE_SIZE
    tails[plan.members, 4:] = _table((prefix_page + blocked)[group], left_over[group], REST)

    group, first, count = _tiles(sizes, tile_rows)
    prefixes = _table(
        plan.member_starts[group] + first, count, prefix_page[group], blocked[group] * PAGE_SIZE, 0, 0, PREFIX
    )
    chunk, first, count = _tiles(chunks, tile_rows)
    pieces = _table(
        2 * rows + plan.prompt_starts[chunk] + first,
        count,
        len(own.pages) + len(shared.pages) + prompts.starts[chunk],
        (prompts.lengths - chunks)[chunk] + first + count,
        *(0, 0, WHOLE),
    )
    tiles = np.concatenate([pieces[::-1], prefixes])  # a chunk's longest job starts first
    return Jobs(
        np.array([len(tiles)]),
        padded(tiles, rows + len(pieces)),
        np.array([len(tails)]),
        padded(tails, rows),
        np.concatenate([padded(plan.members, rows), np.arange(rows + plan.prompt_starts[-1])]),
        np.concatenate([own.pages, shared.pages, prompts.pages]),
    )


def _tiles(sizes: Ints, tile_rows: int) -> tuple[Ints, Ints, Ints]:
    """Each tile's owner, its first row within the owner, and its rows."""
    owner, place = expand_counts(-(-sizes // tile_rows))
    return owner, place * tile_rows, np.minimum(tile_rows, sizes[owner] - place * tile_rows)


def _table(*columns: Ints | int) -> Ints:
    return np.stack(np.broadcast_arrays(*columns), axis=1)
