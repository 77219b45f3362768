"""Works out which pages each token attends to, so that cascade attention reads a shared prefix once."""

import numpy as np

from nibbleflow.engine.pages import SCRATCH_PAGE
from nibbleflow.engine.requests import RequestTable
from nibbleflow.kernels.attention.interface import AttentionPlan, Spans
from nibbleflow.kernels.rope import PAGE_SIZE
from nibbleflow.kernels.upload import IntArray, expand_counts, offsets_of

MIN_SHARED_PAGES = 4  # a shorter prefix is cheaper to read again than to merge
MIN_GROUP_SIZE = 2
NO_ROWS = np.zeros(0, np.int64)
NO_SPANS = Spans(NO_ROWS, np.zeros(1, np.int64), NO_ROWS)


def choose_shared_prefixes(table: RequestTable, slots: IntArray, ref_counts: IntArray) -> None:
    """Set `table.num_shared_pages` to the prefix of each request that saves the most reading.

    The saving is the prefix's length times the number of other requests that hold it.
    """
    page_table = table.page_table
    max_pages = page_table.shape[1]
    # A request keeps at least its newest token to itself.
    shareable_pages = (table.num_tokens[slots] - 1) // PAGE_SIZE
    # Sharing only thins out with depth, so the search stops where no page has a second user.
    max_depth = MIN_SHARED_PAGES
    while max_depth < max_pages:
        is_shared = (shareable_pages > max_depth) & (ref_counts[page_table[slots, max_depth]] > 1)
        if not is_shared.any():
            break
        max_depth *= 2
    depths = np.arange(1, min(max_depth, max_pages) + 1)
    other_users = ref_counts[page_table[slots, : len(depths)]] - 1
    eligible = (depths <= shareable_pages[:, None]) & (depths >= MIN_SHARED_PAGES)
    savings = other_users * depths * eligible
    table.num_shared_pages[slots] = np.where(savings.any(axis=1), savings.argmax(axis=1) + 1, 0)


def request_spans(table: RequestTable, slots: IntArray, first_pages: IntArray, seq_lens: IntArray) -> Spans:
    """Return a span for each request, from its page `first_pages` up to its token `seq_lens`."""
    if not len(slots):
        return NO_SPANS
    num_pages = -(-seq_lens // PAGE_SIZE) - first_pages
    span_index, offsets = expand_counts(num_pages)
    pages = table.page_table[slots[span_index], first_pages[span_index] + offsets]
    return Spans(pages, offsets_of(num_pages), seq_lens - first_pages * PAGE_SIZE)


def plan_decodes(table: RequestTable, slots: IntArray) -> tuple[Spans, Spans, IntArray, IntArray]:
    """Group decode rows by shared prefix, and return the first four fields of an `AttentionPlan`.

    These are each row's suffix, each group's prefix, the groups' rows, and where each group's rows start.
    """
    prefix_pages = table.num_shared_pages[slots]
    seq_lens = table.num_tokens[slots]
    if len(slots) < MIN_GROUP_SIZE or not prefix_pages.any():
        suffixes = request_spans(table, slots, np.zeros_like(prefix_pages), seq_lens)
        return suffixes, NO_SPANS, NO_ROWS, NO_SPANS.starts
    # Rows that hold the same page hold the same tokens up to it.
    last_prefix_page = np.where(prefix_pages > 0, table.page_table[slots, prefix_pages - 1], SCRATCH_PAGE)
    group_pages, first_rows, group_of_row, group_sizes = np.unique(
        last_prefix_page, return_index=True, return_inverse=True, return_counts=True
    )
    is_shared = (group_pages != SCRATCH_PAGE) & (group_sizes >= MIN_GROUP_SIZE)
    prefix_pages = np.where(is_shared[group_of_row], prefix_pages, 0)
    rows_by_group = np.argsort(group_of_row, kind="stable")
    first_rows = first_rows[is_shared]
    prefix_lens = prefix_pages[first_rows] * PAGE_SIZE
    suffixes = request_spans(table, slots, prefix_pages, seq_lens)
    prefixes = request_spans(table, slots[first_rows], np.zeros_like(first_rows), prefix_lens)
    members = rows_by_group[prefix_pages[rows_by_group] > 0]
    return suffixes, prefixes, members, offsets_of(group_sizes[is_shared])


def decode_only_plan(plan: AttentionPlan, positions: IntArray) -> AttentionPlan:
    """Return the plan with each prefill token as a decode row. `positions` covers the whole step."""
    num_decodes = len(plan.suffixes.lengths)
    chunk_lens = np.diff(plan.prompt_starts)
    chunk_of_token = expand_counts(chunk_lens)[0]
    context_pages = (plan.prompts.lengths - chunk_lens) // PAGE_SIZE
    # Such a chunk's tokens form a group, which reads the pages before the chunk once.
    is_group = (context_pages >= MIN_SHARED_PAGES) & (chunk_lens >= MIN_GROUP_SIZE)
    prefix_pages = np.where(is_group, context_pages, 0)
    group_chunks = np.flatnonzero(is_group)
    seq_lens = positions[num_decodes:] + 1
    prefix_lens = prefix_pages[group_chunks] * PAGE_SIZE
    suffixes = plan.prompts.cut(chunk_of_token, prefix_pages[chunk_of_token], seq_lens)
    prefixes = plan.prompts.cut(group_chunks, np.zeros_like(group_chunks), prefix_lens)
    members = np.concatenate([plan.members, num_decodes + np.flatnonzero(is_group[chunk_of_token])])
    group_sizes = np.concatenate([np.diff(plan.member_starts), chunk_lens[group_chunks]])
    return AttentionPlan(
        _concatenate_spans(plan.suffixes, suffixes),
        _concatenate_spans(plan.prefixes, prefixes),
        members,
        offsets_of(group_sizes),
        NO_SPANS,
        NO_SPANS.starts,
    )


def _concatenate_spans(first: Spans, second: Spans) -> Spans:
    return Spans(
        np.concatenate([first.pages, second.pages]),
        np.concatenate([first.starts, second.starts[1:] + len(first.pages)]),
        np.concatenate([first.lengths, second.lengths]),
    )
