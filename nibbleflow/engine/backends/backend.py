"""The parts of a started backend, and the limits that fit its memory."""

import logging
from typing import Any, NamedTuple

from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.runner import ModelRunner
from nibbleflow.engine.scheduler import SchedulerLimits
from nibbleflow.engine.state_scheduler import FIRST_REQUEST_STATE
from nibbleflow.engine.weights.arena import Arena
from nibbleflow.engine.weights.layout import Layout
from nibbleflow.errors import NibbleflowError
from nibbleflow.kernels.rope import PAGE_SIZE
from nibbleflow.models.architecture import Architecture

log = logging.getLogger(__name__)
MAX_STATE_FRACTION = 0.85  # of the caches' memory; the rest is left for the paged cache
REQUESTS_PER_SNAPSHOT = 8
MIN_SNAPSHOTS = 4
MAX_DRAFT_TOKENS = 128  # in one step; beyond that, further rows are no longer nearly free on a GPU


class Backend(NamedTuple):
    """One rank's model, loaded on its device and ready to run."""

    arena: Arena
    runner: ModelRunner
    limits: SchedulerLimits
    weights_identity: str  # of the checkpoint loaded at start-up; it is the default weight version
    execution: dict[str, Any]  # which device and kernels run the model, for the log and /get_model_info


class CacheBudget(NamedTuple):
    """The memory for one rank's caches, and what takes it."""

    total_bytes: int
    bytes_per_token: int
    bytes_per_state: int  # 0 unless the model keeps a state for each request


def fit_limits(
    model: Architecture,
    options: EngineOptions,
    budget: CacheBudget,
    default_running_requests: int,
    default_prefill_tokens: int,
) -> SchedulerLimits:
    """Choose the scheduler's limits, so that the caches fit their budget."""
    max_running_requests = options.max_running_requests or default_running_requests
    num_states = 0
    if budget.bytes_per_state:
        max_running_requests, num_states = _fit_states(budget, max_running_requests)
    capacity_tokens = (budget.total_bytes - num_states * budget.bytes_per_state) // budget.bytes_per_token
    requested_context = options.context_length or model.usable_context
    usable_tokens = max_running_requests * (requested_context + PAGE_SIZE)
    num_pages = min(capacity_tokens, options.max_total_tokens or capacity_tokens, usable_tokens) // PAGE_SIZE
    if num_pages < 1:
        raise NibbleflowError(f"There is room for fewer than {PAGE_SIZE} tokens of KV cache.")
    cache_tokens = num_pages * PAGE_SIZE
    if cache_tokens < requested_context:
        log.warning(
            "The KV cache limits the context to %d tokens instead of %d.", cache_tokens, requested_context
        )
    return SchedulerLimits(
        context_length=min(requested_context, cache_tokens),
        max_running_requests=max_running_requests,
        max_prefill_tokens=options.chunked_prefill_size or default_prefill_tokens,
        num_pages=num_pages + 1,  # with the scratch page
        num_states=num_states,
        max_draft_tokens=min(MAX_DRAFT_TOKENS, max_running_requests * options.max_drafts),
    )


def _fit_states(budget: CacheBudget, wanted_requests: int) -> tuple[int, int]:
    """Return how many requests can run at once, and the slots for their states and for snapshots."""
    room = int(budget.total_bytes * MAX_STATE_FRACTION) // budget.bytes_per_state - FIRST_REQUEST_STATE
    num_snapshots = max(min(room, wanted_requests) // REQUESTS_PER_SNAPSHOT, MIN_SNAPSHOTS)
    num_requests = min(wanted_requests, room - num_snapshots)
    size = f"{budget.bytes_per_state / 1e6:.0f} MB"
    if num_requests < 1:
        raise NibbleflowError(f"There is no room for the requests' states, which take {size} each.")
    if num_requests < wanted_requests:
        log.warning("States of %s each limit the running requests to %d.", size, num_requests)
    return num_requests, FIRST_REQUEST_STATE + num_requests + num_snapshots


def format_name(layout: Layout) -> str:
    """Name the kinds of weight that a quantized model is served in, such as NVFP4 and FP8."""
    quantization = layout.description.quantization
    if layout.online_names:
        return "NVFP4, quantized online"
    return " and ".join(entry.kind for entry in quantization.module_formats) if quantization else "16-bit"
