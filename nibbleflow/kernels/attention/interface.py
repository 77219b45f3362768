"""The interface of attention backends, and the metadata that the scheduler gives them."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from nibbleflow.kernels.rope import PAGE_SIZE, LayerCache
from nibbleflow.kernels.upload import IntArray, expand_counts, offsets_of

# Maps one layer's queries [tokens, heads, head_dim + rope_dim] and KV cache to [tokens, heads, head_dim].
Attend = Callable[[torch.Tensor, LayerCache], torch.Tensor]
AttendInto = Callable[[torch.Tensor, LayerCache, torch.Tensor], object]  # writes to its third argument


class Spans(NamedTuple):
    """A page table in CSR form. Each span is a run of cached tokens that begins on a page boundary."""

    pages: IntArray  # of all spans, end to end
    starts: IntArray  # each span's first entry in `pages`, and then the total
    lengths: IntArray  # in tokens

    def pages_of(self, span: int) -> IntArray:
        return self.pages[self.starts[span] : self.starts[span + 1]]

    def cut(self, indices: IntArray, first_pages: IntArray, ends: IntArray) -> "Spans":
        """Return the spans at `indices`, each cut from its page `first_pages` up to its token `ends`."""
        num_pages = -(-ends // PAGE_SIZE) - first_pages
        span_index, offsets = expand_counts(num_pages)
        pages = self.pages[(self.starts[indices] + first_pages)[span_index] + offsets]
        return Spans(pages, offsets_of(num_pages), ends - first_pages * PAGE_SIZE)


class AttentionPlan(NamedTuple):
    """What each token of a step attends to. Decode rows come first, one token each, then prefill chunks."""

    suffixes: Spans  # for each decode row, its suffix: the tokens after its shared prefix
    prefixes: Spans  # for each group of decode rows, the prefix that they share
    members: IntArray  # the rows of all groups, end to end
    member_starts: IntArray  # each group's first entry in `members`, and then the total
    prompts: Spans  # for each prefill chunk, its request's tokens up to the chunk's end
    prompt_starts: IntArray  # each chunk's first token after the decode rows, and then the total


class Attention(Protocol):
    """An attention backend."""

    def prepare(self, plan: AttentionPlan, num_decodes: int) -> Attend:
        """Plan one step, and return the function that every layer calls.

        `num_decodes` counts the decode rows with any padding after them.
        """
