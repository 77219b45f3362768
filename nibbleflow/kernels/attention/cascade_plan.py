"""Cuts the decoding rows' attention into pieces of even size for the GPU."""

from typing import NamedTuple

import numpy as np

from nibbleflow.kernels.attention.interface import AttentionPlan
from nibbleflow.kernels.rope import PAGE_SIZE
from nibbleflow.kernels.upload import Ints, expand_counts, offsets_of, padded

MAX_SPLITS = 16  # a row merges its partial results one after another
MIN_PIECE_PAGES = 8
LONG_TAIL_PAGES = 32
PIECE_FIELDS = 5
ROW_FIELDS = 4


class Pieces(NamedTuple):
    """A piece is one tile of rows against one stretch of pages; each of its rows gets a partial result."""

    piece_count: Ints
    pieces: Ints  # first member, members, first page, pages, which of a row's partial results this is
    members: Ints
    rows: Ints  # first page, tokens, first partial result, partial results
    pages: Ints


def most_pieces(rows: int, wanted: int) -> int:
    return 2 * rows + wanted


def most_partials(rows: int, wanted: int, tile_rows: int) -> int:
    return 2 * rows + wanted * tile_rows


def cut_into_pieces(plan: AttentionPlan, rows: int, tile_rows: int, wanted: int) -> Pieces:
    """`wanted` pieces would fill the GPU. Every array but `pages` has a length fixed by `rows`."""
    own = plan.own
    shared = plan.shared
    own_pages = np.diff(own.starts)
    # One program walks each row's tail, so a tail that would outlast the others is cut up like a prefix.
    long_rows = np.flatnonzero(own_pages > max(LONG_TAIL_PAGES, 2 * len(own.pages) // wanted))
    row_table = np.zeros((rows, ROW_FIELDS), np.int32)
    live = row_table[: len(own_pages)]
    live[:, 0] = own.starts[:-1]
    live[:, 1] = own.lengths
    if not len(long_rows) and not len(plan.members):
        nothing = np.zeros(most_pieces(rows, wanted) * PIECE_FIELDS, np.int32)
        return Pieces(nothing[:1], nothing, nothing[: 2 * rows], row_table, own.pages)

    taken = own_pages[long_rows] - 1
    live[long_rows, 0] += taken
    live[long_rows, 1] -= taken * PAGE_SIZE
    members = np.concatenate([plan.members, long_rows])
    sizes = np.concatenate([np.diff(plan.member_starts), np.ones_like(long_rows)])
    first_page = np.concatenate([len(own.pages) + shared.starts[:-1], own.starts[long_rows]])
    pages = np.concatenate([np.diff(shared.starts), taken])

    tiles = -(-sizes // tile_rows)
    fair_share = max(MIN_PIECE_PAGES, -(-int(tiles @ pages) // wanted))
    piece_pages = -(-pages // np.clip(pages // fair_share, 1, MAX_SPLITS))
    splits = -(-pages // piece_pages)

    prefix_splits = np.zeros(rows, np.int64)
    prefix_splits[plan.members] = np.repeat(splits, sizes)[: len(plan.members)]
    row_table[:, 3] = prefix_splits
    row_table[long_rows, 3] += splits[len(shared.lengths) :]
    row_table[:, 2] = offsets_of(row_table[:, 3])[:-1]
    first_partial = np.concatenate([np.zeros_like(shared.lengths), prefix_splits[long_rows]])

    span, place = expand_counts(tiles * splits)
    split, tile = np.divmod(place, tiles[span])
    columns = [
        offsets_of(sizes)[span] + tile * tile_rows,
        np.minimum(tile_rows, sizes[span] - tile * tile_rows),
        first_page[span] + split * piece_pages[span],
        np.minimum(piece_pages[span], pages[span] - split * piece_pages[span]),
        first_partial[span] + split,
    ]
    return Pieces(
        np.array([len(span)]),
        padded(np.stack(columns, axis=1), most_pieces(rows, wanted)),
        padded(members, 2 * rows),
        row_table,
        np.concatenate([own.pages, shared.pages]),
    )
