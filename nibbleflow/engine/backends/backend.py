"""What a started backend consists of, and the limits that fit its memory."""

import logging
from typing import Any, NamedTuple

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.runner import Runner
from nibbleflow.engine.scheduler import SchedulerLimits
from nibbleflow.engine.weights.arena import Arena
from nibbleflow.errors import NibbleflowError
from nibbleflow.kernels.rope import PAGE_SIZE
from nibbleflow.models.architecture import Architecture

log = logging.getLogger(__name__)


class Backend(NamedTuple):
    arena: Arena
    runner: Runner
    limits: SchedulerLimits
    identity: str
    path: dict[str, Any]  # what runs where, for the log and /get_model_info


def fit_limits(
    model: Architecture, options: EngineOptions, defaults: tuple[int, int], tokens: int
) -> SchedulerLimits:
    """`defaults` are the running requests and the prefill chunk; `tokens` is what the KV memory can hold."""
    running = options.max_running_requests or defaults[0]
    wanted = options.context_length or model.usable_context
    pages = min(tokens, options.max_total_tokens or tokens, running * (wanted + PAGE_SIZE)) // PAGE_SIZE
    if pages < 1:
        raise NibbleflowError(f"There is room for fewer than {PAGE_SIZE} tokens of KV cache.")
    if pages * PAGE_SIZE < wanted:
        log.warning("The KV cache limits the context to %d tokens instead of %d.", pages * PAGE_SIZE, wanted)
    return SchedulerLimits(
        min(wanted, pages * PAGE_SIZE), running, options.chunked_prefill_size or defaults[1], pages + 1
    )


def format_name(checkpoint: Checkpoint) -> str:
    return checkpoint.description.format.rpartition("_")[2]
