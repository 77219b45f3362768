"""Chooses between the built-in engine and the reference engine, and starts the one chosen."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from nibbleflow.checkpoint.folder import Checkpoint, open_checkpoint
from nibbleflow.engine.backends.device import choose_device, gpu_unsupported_reason
from nibbleflow.engine.builtin import BuiltinEngine
from nibbleflow.engine.core import EngineCore
from nibbleflow.engine.messages import WorkerMessage
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.stall import unless_stalled
from nibbleflow.errors import NotBuiltInError, UnsupportedError
from nibbleflow.formats.quantization import NVFP4_ONLINE

log = logging.getLogger(__name__)


def start_engine(
    folder: Path,
    options: EngineOptions,
    report: Callable[[WorkerMessage], None],
    model_path: str | None = None,
    weight_version: str | None = None,
    on_rank_lost: Callable[[str], None] = log.error,
) -> EngineCore:
    """Start the engine that the options ask for, on this machine's best device unless they name another."""
    options = replace(options, device=choose_device(options.device))
    reason = "--engine asks for it."
    if options.engine != "reference":
        try:
            checkpoint = _open_for_builtin(folder, options)
        except NotBuiltInError as error:
            if options.engine == "builtin":
                raise UnsupportedError(f"{error} Use --engine reference.") from None
            reason = str(error)
        else:
            log.info("Using the built-in engine, which runs this model on %s.", options.device)
            return BuiltinEngine(checkpoint, options, report, model_path, weight_version, on_rank_lost)
    log.info("Using the reference engine on %s: %s", options.device, reason)
    _refuse_builtin_options(options, reason)
    from nibbleflow.engine.reference.engine import ReferenceEngine  # imports transformers

    return ReferenceEngine(folder, options, report, model_path, weight_version)


def _open_for_builtin(folder: Path, options: EngineOptions) -> Checkpoint:
    """Open a checkpoint. Raise NotBuiltInError unless the built-in engine runs it on the chosen device."""
    checkpoint = unless_stalled(folder, partial(open_checkpoint, folder, options.config_overrides))
    model = checkpoint.description.architecture
    if options.device == "cuda" and (obstacle := gpu_unsupported_reason(model)):
        raise NotBuiltInError(f"The built-in engine runs this model here only with --device cpu: {obstacle}.")
    return checkpoint


def _refuse_builtin_options(options: EngineOptions, reason: str) -> None:
    """Raise UnsupportedError for an option that the reference engine cannot honour."""
    flags = []
    if options.tp_size > 1:
        flags.append(f"--tp {options.tp_size}")
    if options.kv_cache_dtype != "auto" and (options.kv_cache_dtype, options.device) != ("bf16", "cuda"):
        flags.append(f"--kv-cache-dtype {options.kv_cache_dtype}")
    if options.staging == "host" and options.device == "cuda":
        flags.append("--staging host")
    if options.quantizes_online:
        flags.append(f"--quantization {NVFP4_ONLINE}")
    if options.enable_memory_saver:
        flags.append("--enable-memory-saver")
    if options.enable_return_routed_experts:
        flags.append("--enable-return-routed-experts")
    if options.speculative_algorithm:
        flags.append("--speculative-algorithm")
    if flags:
        raise UnsupportedError(
            f"The reference engine does not support {' or '.join(flags)}. Why it was chosen: {reason}"
        )
