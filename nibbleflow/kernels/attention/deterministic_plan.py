"""The plan of deterministic attention. A job is one tile of query tokens against one run of pages."""

from typing import NamedTuple

import numpy as np

from nibbleflow.kernels.attention.interface import AttentionPlan
from nibbleflow.kernels.rope import PAGE_SIZE
from nibbleflow.kernels.upload import IntArray, expand_counts, padded, split_into_tiles

# A job's fields are: first member, members, first page, tokens that the last member attends to,
# first borrowed page, borrowed pages, and mode. Borrowed pages are read before the job's own.
JOB_FIELDS = 7

# A job's modes.
WHOLE = 0  # starts from the first key and writes the output
PREFIX = 1  # starts from the first key and saves its softmax state
RESUME = 2  # continues from a saved state and writes the output


class Jobs(NamedTuple):
    """The tables that the deterministic attention kernel reads."""

    num_tiles: IntArray
    tiles: IntArray  # the jobs for prefill chunks and shared prefixes
    num_suffixes: IntArray
    suffixes: IntArray  # one job for each decode row
    members: IntArray  # the query tokens that the jobs refer to
    row_lengths: IntArray  # of each decode row that shares a prefix, with that prefix
    pages: IntArray


def list_jobs(plan: AttentionPlan, num_decodes: int, tile_rows: int, block_pages: int) -> Jobs:
    """List one step's jobs, for a kernel that reads `block_pages` pages in each iteration.

    Without prefill chunks, every array but `pages` has a length fixed by `num_decodes`.
    """
    suffixes = plan.suffixes
    prefixes = plan.prefixes
    prompts = plan.prompts
    group_sizes = np.diff(plan.member_starts)
    chunk_lengths = np.diff(plan.prompt_starts)
    # A prefix is shortened to whole blocks, and each of its rows borrows the pages that are left over.
    prefix_blocks, leftover_pages = np.divmod(np.diff(prefixes.starts), block_pages)
    prefix_first_page = len(suffixes.pages) + prefixes.starts[:-1]
    prefix_pages = prefix_blocks * block_pages

    suffix_jobs = np.zeros((len(suffixes.lengths), JOB_FIELDS), np.int32)
    member_group, _ = expand_counts(group_sizes)
    first_member = num_decodes + np.arange(len(suffix_jobs))
    suffix_jobs[:, :4] = _stack_columns(first_member, 1, suffixes.starts[:-1], suffixes.lengths)
    suffix_jobs[plan.members, 3] += leftover_pages[member_group] * PAGE_SIZE
    first_borrowed = (prefix_first_page + prefix_pages)[member_group]
    suffix_jobs[plan.members, 4:] = _stack_columns(first_borrowed, leftover_pages[member_group], RESUME)

    group, first_row, num_rows = split_into_tiles(group_sizes, tile_rows)
    prefix_jobs = _stack_columns(
        plan.member_starts[group] + first_row,
        num_rows,
        prefix_first_page[group],
        prefix_pages[group] * PAGE_SIZE,
        0,
        0,
        PREFIX,
    )
    chunk, first_row, num_rows = split_into_tiles(chunk_lengths, tile_rows)
    prefill_jobs = _stack_columns(
        2 * num_decodes + plan.prompt_starts[chunk] + first_row,
        num_rows,
        len(suffixes.pages) + len(prefixes.pages) + prompts.starts[chunk],
        (prompts.lengths - chunk_lengths)[chunk] + first_row + num_rows,
        0,
        0,
        WHOLE,
    )
    tile_jobs = np.concatenate([prefill_jobs[::-1], prefix_jobs])  # a chunk's longest job starts first
    all_tokens = np.arange(num_decodes + plan.prompt_starts[-1])
    row_lengths = padded(suffixes.lengths, num_decodes)
    row_lengths[plan.members] += prefixes.lengths[member_group]
    return Jobs(
        num_tiles=np.array([len(tile_jobs)]),
        tiles=padded(tile_jobs, num_decodes + len(prefill_jobs)),
        num_suffixes=np.array([len(suffix_jobs)]),
        suffixes=padded(suffix_jobs, num_decodes),
        members=np.concatenate([padded(plan.members, num_decodes), all_tokens]),
        row_lengths=row_lengths,
        pages=np.concatenate([suffixes.pages, prefixes.pages, prompts.pages]),
    )


def _stack_columns(*columns: IntArray | int) -> IntArray:
    return np.stack(np.broadcast_arrays(*columns), axis=1)
