"""Shortens a step's plan for the layers that have a sliding window."""

import numpy as np

from nibbleflow.kernels.attention.interface import AttentionPlan
from nibbleflow.kernels.rope import PAGE_SIZE
from nibbleflow.kernels.upload import expand_counts, offsets_of


def within_window(plan: AttentionPlan, window: int | None) -> AttentionPlan:
    """Drop the pages that no decode row sees. The kernels must still mask the rest, row by row."""
    if window is None:
        return plan
    suffixes = plan.suffixes
    prefixes = plan.prefixes
    hidden_suffix_pages = np.maximum(suffixes.lengths - window, 0) // PAGE_SIZE
    group_of_member, _ = expand_counts(np.diff(plan.member_starts))
    reach = window - suffixes.lengths[plan.members]  # how far into its prefix a row sees
    sees_prefix = reach > 0
    longest_reach = np.zeros(len(prefixes.lengths), np.int64)
    np.maximum.at(longest_reach, group_of_member, reach)
    groups, group_sizes = np.unique(group_of_member[sees_prefix], return_counts=True)
    hidden_prefix_pages = np.maximum(prefixes.lengths - longest_reach, 0) // PAGE_SIZE
    return plan._replace(
        suffixes=suffixes.cut(np.arange(len(suffixes.lengths)), hidden_suffix_pages, suffixes.lengths),
        prefixes=prefixes.cut(groups, hidden_prefix_pages[groups], prefixes.lengths[groups]),
        members=plan.members[sees_prefix],
        member_starts=offsets_of(group_sizes),
    )
