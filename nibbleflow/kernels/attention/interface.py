"""The interface of attention backends, and the metadata that the scheduler gives them."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from nibbleflow.kernels.rope import LayerCache
from nibbleflow.kernels.upload import IntArray

# Maps one layer's queries [tokens, heads, head_dim] and KV cache to an output of the queries' shape.
Attend = Callable[[torch.Tensor, LayerCache], torch.Tensor]


class Spans(NamedTuple):
    """A page table in CSR form. Each span is a run of cached tokens that begins on a page boundary."""

    pages: IntArray  # of all spans, end to end
    starts: IntArray  # each span's first entry in `pages`, and then the total
    lengths: IntArray  # in tokens

    def pages_of(self, span: int) -> IntArray:
        return self.pages[self.starts[span] : self.starts[span + 1]]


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
