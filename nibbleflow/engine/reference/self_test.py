"""Finds the fastest way of running a model that agrees with its plain forward pass."""

import copy
import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from nibbleflow.checkpoint.pretrained.skeleton import Model, decoder_layers
from nibbleflow.engine.reference.model import ReferenceModel
from nibbleflow.kernels.upload import IntArray

log = logging.getLogger(__name__)
NUM_ROWS = 3
PREFIX_END = 5
PROMPT_END = 12
DROP_AT = 14
LENGTH = 16
SEEDS = (0, 1)  # the second is tried if the first fails, since a near tie between two experts can tip
# Of the mean error of a token's logits, relative to their spread.
FLOAT32_TOLERANCE = 1e-4
BFLOAT16_TOLERANCE = 0.1


class Abilities(NamedTuple):
    """What a model's cache can be trusted with."""

    caches: bool
    batches: bool  # several rows, which can be copied and dropped
    chunks: bool  # several tokens at once after cached ones, which a shared prefix needs too

    def __str__(self) -> str:
        if not self.caches:
            return "one request at a time, without a cache"
        rows = "cohorts in lockstep" if self.batches else "one request at a time"
        return rows if self.chunks else f"{rows}, with whole prompts"


BEST_FIRST = (
    Abilities(caches=True, batches=True, chunks=True),
    Abilities(caches=True, batches=True, chunks=False),
    Abilities(caches=True, batches=False, chunks=True),
    Abilities(caches=True, batches=False, chunks=False),
)
UNCACHED = Abilities(caches=False, batches=False, chunks=False)


def find_abilities(model: ReferenceModel, may_batch: bool) -> Abilities:
    """Try each way of running the model, and return the first whose logits are right."""
    candidates = [abilities for abilities in BEST_FIRST if may_batch or not abilities.batches]
    with model.without_rounding():  # it would magnify harmless differences
        try:
            with _in_float32(model.module):
                return _first_that_agrees(model, candidates, FLOAT32_TOLERANCE)
        except (RuntimeError, AssertionError) as failure:  # too little memory, or a kernel that needs 16 bits
            log.warning("The self-test cannot run in float32, so it sees only large errors (%s).", failure)
        return _first_that_agrees(model, candidates, BFLOAT16_TOLERANCE)


def _first_that_agrees(model: ReferenceModel, candidates: list[Abilities], tolerance: float) -> Abilities:
    probes = [_plain_forward(model, seed) for seed in SEEDS]
    for abilities in candidates:
        try:
            for token_ids, expected in probes:
                error = _replay(model, abilities, token_ids, expected)
                if error <= tolerance:
                    return abilities
            problem = f"its logits differ from a plain forward pass's by {error:.2%}"
        except Exception as failure:  # a family's cache can fail in any way
            problem = f"{type(failure).__name__}: {failure}"
        log.warning("The self-test rules out running this model as %s (%s).", abilities, problem)
    return UNCACHED


def _plain_forward(model: ReferenceModel, seed: int) -> tuple[IntArray, torch.Tensor]:
    """Return rows of random tokens with a shared prefix, and their logits when each is run alone."""
    num_ids = min(model.config.vocab_size, 1000)
    token_ids = np.random.default_rng(seed).integers(num_ids, size=(NUM_ROWS, LENGTH))
    token_ids[:, :PREFIX_END] = token_ids[0, :PREFIX_END]
    return token_ids, torch.cat([model.forward(row[None], LENGTH, use_cache=False)[0] for row in token_ids])


@contextmanager
def _in_float32(module: Model) -> Iterator[None]:
    """Compute in float32, widening one layer at a time. bf16's noise would hide a lost recurrent state."""

    def narrow_tensors(owner: torch.nn.Module) -> list[torch.Tensor]:
        return [
            tensor for tensor in chain(owner.parameters(), owner.buffers()) if tensor.dtype == torch.bfloat16
        ]

    def widen(tensors: Iterable[torch.Tensor], *_: object) -> None:
        for tensor in tensors:
            tensor.data = originals[tensor].float()

    def restore(tensors: Iterable[torch.Tensor], *_: object) -> None:
        for tensor in tensors:
            tensor.data = originals[tensor]

    originals = {tensor: tensor.data for tensor in narrow_tensors(module)}
    outside_layers = set(originals)
    with ExitStack() as stack:
        stack.callback(restore, originals)
        for layer in decoder_layers(module).values():
            tensors = narrow_tensors(layer)
            outside_layers -= set(tensors)
            stack.enter_context(layer.register_forward_pre_hook(partial(widen, tensors)))
            stack.enter_context(layer.register_forward_hook(partial(restore, tensors)))
        widen(outside_layers)
        yield


def _replay(
    model: ReferenceModel, abilities: Abilities, token_ids: IntArray, expected: torch.Tensor
) -> float:
    """Run the tokens the way a cohort would, and return the mean error of the logits that used the cache."""
    rows = np.arange(NUM_ROWS if abilities.batches else 1)
    shares_prefix = abilities.batches and abilities.chunks
    start = PREFIX_END if abilities.chunks else PROMPT_END
    _, cache = model.forward(token_ids[rows[:1] if shares_prefix else rows, :start], 1)
    if shares_prefix:
        cache = copy.deepcopy(cache)
        model.select_rows(cache, np.zeros_like(rows))
    # Another cohort may run in between, which spoils any state that the model keeps outside its cache.
    model.forward(token_ids[:1, -2:], 1)

    errors = []
    for end in range(max(start + 1, PROMPT_END), LENGTH + 1):
        if start == DROP_AT and abilities.batches:
            rows = rows[1:]
            model.select_rows(cache, rows)
        logits, cache = model.forward(token_ids[rows, start:end], end - start, start, cache)
        plain = expected[rows.tolist(), start:end]
        errors.append(((logits - plain).std(dim=2) / plain.std(dim=2).clamp(min=1e-6)).flatten())
        start = end
    return float(torch.cat(errors).mean())
