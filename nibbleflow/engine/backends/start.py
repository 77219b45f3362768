"""Chooses the device, and builds the arena, the model and the KV cache on it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.engine.backends.backend import Backend
from nibbleflow.engine.backends.cpu import start_on_cpu
from nibbleflow.engine.backends.device import choose_device
from nibbleflow.engine.kv_cache import require_fitting_scales
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.parallel.group import TensorParallelGroup
from nibbleflow.engine.weights.sharding import ModelShard
from nibbleflow.errors import UsageError


def resolve_options(checkpoint: Checkpoint, options: EngineOptions) -> EngineOptions:
    """Refuses what cannot work, and returns the options with the device chosen."""
    model = checkpoint.description.architecture
    if (options.context_length or 0) > model.usable_context:
        window = " within its sliding window, which is not supported beyond" * (
            model.window == model.usable_context
        )
        raise UsageError(
            f"--context-length is {options.context_length}; the model has {model.usable_context}{window}."
        )
    if options.tp_size > model.heads:
        raise UsageError(f"--tp is {options.tp_size}, but the model has only {model.heads} attention heads.")
    require_fitting_scales(checkpoint, options.kv_cache_dtype)
    return replace(options, device=choose_device(options.device, model))


def start_backend(checkpoint: Checkpoint, options: EngineOptions, ranks: TensorParallelGroup) -> Backend:
    """Every rank calls this at once, with settled options."""
    shard = ModelShard(checkpoint.description.architecture, ranks.rank, ranks.size)
    if options.device == "cpu":
        return start_on_cpu(checkpoint, options, shard, ranks)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.cuda.mem_get_info)  # makes the CUDA context while the GPU libraries are imported
        from nibbleflow.engine.backends.gpu import start_on_gpu
    return start_on_gpu(checkpoint, options, shard, ranks)
