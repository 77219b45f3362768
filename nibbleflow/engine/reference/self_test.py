"""Finds the fastest way of running a model that agrees with its plain forward pass."""

import copy
import logging
from typing import NamedTuple

import numpy as np
import torch

from nibbleflow.engine.reference.model import ReferenceModel
from nibbleflow.kernels.upload import IntArray

log = logging.getLogger(__name__)
NUM_ROWS = 3
PREFIX_END = 5
PROMPT_END = 12
DROP_AT = 14
LENGTH = 16
# The mean error of a token's logits, relative to their spread. bf16 rounds each shape of GEMM differently.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}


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


def find_abilities(model: ReferenceModel, dtype: torch.dtype, may_batch: bool) -> Abilities:
    """Try each way of running the model, and return the first whose logits are right."""
    token_ids = np.random.default_rng(0).integers(min(model.config.vocab_size, 1000), size=(NUM_ROWS, LENGTH))
    token_ids[:, :PREFIX_END] = token_ids[0, :PREFIX_END]
    expected = torch.cat([model.forward(row[None], LENGTH, use_cache=False)[0] for row in token_ids])
    for abilities in BEST_FIRST:
        if abilities.batches and not may_batch:
            continue
        try:
            error = _replay(model, abilities, token_ids, expected)
        except Exception as failure:  # a family's cache can fail in any way
            problem = f"{type(failure).__name__}: {failure}"
        else:
            if error <= TOLERANCES[dtype]:
                return abilities
            problem = f"its logits differ from a plain forward pass's by {error:.1%}"
        log.warning("The self-test rules out running this model as %s (%s).", abilities, problem)
    return UNCACHED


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
