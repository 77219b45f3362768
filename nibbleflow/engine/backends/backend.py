"""The parts of a started backend, and the limits that fit its memory."""

import logging
from typing import Any, NamedTuple

from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.runner import ModelRunner
from nibbleflow.engine.scheduler import SchedulerLimits
from nibbleflow.engine.weights.arena import Arena
from nibbleflow.engine.weights.layout import Layout
from nibbleflow.errors import NibbleflowError
from nibbleflow.kernels.rope import PAGE_SIZE
from nibbleflow.models.architecture import Architecture

log = logging.getLogger(__name__)


class Backend(NamedTuple):
    """One rank's model, loaded on its device and ready to run."""

    arena: Arena
    runner: ModelRunner
    limits: SchedulerLimits
    weights_identity: str  # of the checkpoint loaded at start-up; it is the default weight version
    execution: dict[str, Any]  # which device and kernels run the model, for the log and /get_model_info


def fit_limits(
    model: Architecture,
    options: EngineOptions,
    capacity_tokens: int,
    default_running_requests: int,
    default_prefill_tokens: int,
) -> SchedulerLimits:
    """Choose the scheduler's limits, given memory for `capacity_tokens` tokens of KV cache."""
    max_running_requests = options.max_running_requests or default_running_requests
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
    )


def format_name(layout: Layout) -> str:
    """Name the kinds of weight that a quantized model is served in, such as NVFP4 and FP8."""
    quantization = layout.description.quantization
    if layout.online_names:
        return "NVFP4, quantized online"
    return " and ".join(entry.kind for entry in quantization.module_formats) if quantization else "16-bit"
