"""The tiles of our prefill attention kernel. A tile is a run of one chunk's consecutive tokens."""

import numpy as np

from nibbleflow.kernels.attention.interface import AttentionPlan
from nibbleflow.kernels.upload import IntArray, split_into_tiles


def list_tiles(plan: AttentionPlan, tile_tokens: int) -> IntArray:
    """Split a step's chunks into tiles, and list them from the longest context down.

    A tile's fields are: first token, tokens, first page, and the tokens that the last one attends to.
    """
    chunk_lens = np.diff(plan.prompt_starts)
    chunk, offsets, num_tokens = split_into_tiles(chunk_lens, tile_tokens)
    lengths = (plan.prompts.lengths - chunk_lens)[chunk] + offsets + num_tokens
    columns = [plan.prompt_starts[chunk] + offsets, num_tokens, plan.prompts.starts[chunk], lengths]
    return np.stack(columns, axis=1)[np.argsort(-lengths, kind="stable")]
