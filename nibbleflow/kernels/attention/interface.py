"""What the scheduler tells an attention backend, and what every backend offers."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from nibbleflow.kernels.rope import LayerCache
from nibbleflow.kernels.upload import Ints

Attend = Callable[[torch.Tensor, LayerCache], torch.Tensor]


class Spans(NamedTuple):
    """Stretches of cached tokens, each beginning on a page boundary."""

    pages: Ints  # of all spans, end to end
    starts: Ints  # each span's first entry in `pages`, and then the total
    lengths: Ints  # in tokens

    def pages_of(self, span: int) -> Ints:
        return self.pages[self.starts[span] : self.starts[span + 1]]


class AttentionPlan(NamedTuple):
    """What each token of a step sees. Decoding rows come first, one token each; then chunks of prompts."""

    own: Spans  # for each decoding row, what follows its shared prefix
    shared: Spans  # for each group of decoding rows, its prefix
    members: Ints  # the rows of all groups, end to end
    member_starts: Ints
    prompts: Spans  # for each chunk, its request's tokens up to the chunk's end
    prompt_starts: Ints  # each chunk's first token after the decoding rows, and then the total


class Attention(Protocol):
    def prepare(self, plan: AttentionPlan, rows: int) -> Attend:
        """For one step. `rows` counts the decoding rows with any padding after them."""
