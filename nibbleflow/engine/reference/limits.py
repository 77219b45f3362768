"""Sizes cohorts and passes by the free memory."""

import logging
from typing import NamedTuple

import numpy as np
import psutil
import torch

from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.reference.cache import SPARE_TOKENS, cache_bytes
from nibbleflow.engine.reference.model import ReferenceModel
from nibbleflow.engine.reference.self_test import Abilities
from nibbleflow.errors import NibbleflowError

log = logging.getLogger(__name__)
PROBE_LENGTHS = (4, 20)
MAX_CPU_CACHE_BYTES = 4 << 30  # without --max-total-tokens
# What a pass holds at once, counting temporary copies.
BYTES_PER_ATTENTION_SCORE = 12
BYTES_PER_PROMPT_LOGIT = 12
BYTES_PER_SAMPLED_LOGIT = 48
MAX_STATE_TOKENS = 4096  # a recurrent state counts as no more tokens of KV cache than this


class CohortLimits(NamedTuple):
    """The sizes that bound a request, a cohort and a pass."""

    context_length: int
    max_running_requests: int
    max_total_tokens: int  # in all cohorts' caches
    row_overhead: int  # what a row takes besides its keys and values, in tokens' worth
    max_prefill_tokens: int  # in one pass
    max_scored_tokens: int  # in a pass that returns the logits of all its tokens
    max_attention_pairs: int  # of a query and a key, in one pass
    max_length_gap: int  # between the prompts of a cohort's oldest request and of another
    rope_switch: int | None


def free_bytes(device: torch.device) -> int:
    """Return how much more memory this process could take on a device."""
    if device.type == "cpu":
        return psutil.virtual_memory().available
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


def fit_limits(
    model: ReferenceModel, abilities: Abilities, options: EngineOptions, model_context: int, weight_bytes: int
) -> CohortLimits:
    """Divide the memory that the weights leave between caches, passes and, if it fits, a reload."""
    on_gpu = model.device.type == "cuda"
    spare = free_bytes(model.device)
    if on_gpu:
        _, total = torch.cuda.mem_get_info()
        spare = min(spare, int(total * options.mem_fraction_static) - weight_bytes)
    if weight_bytes < spare // 2:
        spare -= weight_bytes
    working_bytes = spare // 4
    bytes_per_token, state_tokens = _measure_cache(model, abilities)
    budget = spare // 2
    if not (on_gpu or options.max_total_tokens):
        budget = min(budget, MAX_CPU_CACHE_BYTES)
    capacity = budget // bytes_per_token
    capacity = min(capacity, options.max_total_tokens or capacity)
    if capacity < 1:
        raise NibbleflowError(
            f"The weights take {weight_bytes / 1e9:.1f} GB, and leave no room for a KV cache."
        )

    context_length = options.context_length or model_context
    if capacity < context_length:
        log.warning("The KV cache limits the context to %d tokens instead of %d.", capacity, context_length)
    vocab_size = model.config.vocab_size
    max_rows = options.max_running_requests or (2048 if on_gpu else 256)
    max_rows = min(max_rows, max(1, working_bytes // (vocab_size * BYTES_PER_SAMPLED_LOGIT)))
    limits = CohortLimits(
        context_length=min(context_length, capacity),
        max_running_requests=max_rows if abilities.batches else 1,
        max_total_tokens=capacity,
        row_overhead=state_tokens + SPARE_TOKENS,
        max_prefill_tokens=options.chunked_prefill_size or (8192 if on_gpu else 1024),
        max_scored_tokens=working_bytes // (vocab_size * BYTES_PER_PROMPT_LOGIT),
        max_attention_pairs=working_bytes
        // (_size(model, "num_attention_heads") * BYTES_PER_ATTENTION_SCORE),
        # A longer prompt's end is read a token at a time, which costs a GPU less than another cohort would.
        max_length_gap=128 if on_gpu else 16,
        rope_switch=model.rope_switch,
    )
    if options.deterministic:  # how a prompt is cut into passes must not depend on the free memory
        return limits._replace(max_scored_tokens=512, max_attention_pairs=1 << 22)
    return limits


def _measure_cache(model: ReferenceModel, abilities: Abilities) -> tuple[int, int]:
    """Return the bytes that a token takes, and a row's state of fixed size in tokens' worth."""
    # Attention may expand one layer's keys and values to all query heads, and a layer is copied as it grows.
    heads = _size(model, "num_attention_heads")
    width = max(
        heads * _size(model, "head_dim"), heads * _size(model, "qk_head_dim"), _size(model, "hidden_size")
    )
    transient_bytes = 4 * width * model.module.dtype.itemsize
    if not abilities.caches:
        return transient_bytes, 0
    short, long = PROBE_LENGTHS
    short_bytes, long_bytes = (
        cache_bytes(model.forward(np.arange(length)[None], 1)[1]) for length in PROBE_LENGTHS
    )
    state_bytes = 2 * short_bytes  # a pass copies a recurrent state
    growth = (long_bytes - short_bytes) // (long - short)
    bytes_per_token = max(growth + transient_bytes, state_bytes // MAX_STATE_TOKENS)
    return bytes_per_token, state_bytes // bytes_per_token


def _size(model: ReferenceModel, name: str) -> int:
    """Read a size from the configuration: the largest if layers differ, and 1 if the family has none."""
    configs = (
        model.config.per_layer_config if getattr(model.config, "is_heterogeneous", False) else [model.config]
    )
    sizes = [getattr(config, name, None) for config in configs]
    return max([1, *(size for size in sizes if isinstance(size, int))])
