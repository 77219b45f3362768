"""Chooses the device, and builds the arena, the model and the KV cache on it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.engine.backends.backend import Backend
from nibbleflow.engine.backends.cpu import start_on_cpu
from nibbleflow.engine.backends.device import choose_device
from nibbleflow.engine.backends.toolchain import prepare_compilers
from nibbleflow.engine.kv_cache import check_kv_scales
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.parallel.group import TensorParallelGroup
from nibbleflow.errors import UsageError
from nibbleflow.kernels.portability import reads_e4m3


def resolve_options(checkpoint: Checkpoint, options: EngineOptions) -> EngineOptions:
    """Check the options against the model, and return them with the device chosen."""
    model = checkpoint.description.architecture
    if (options.context_length or 0) > model.usable_context:
        raise UsageError(
            f"--context-length is {options.context_length}; the model has {model.usable_context}."
        )
    heads = min(shape.heads for shape in model.attention_shapes())
    if options.tp_size > heads:
        raise UsageError(f"--tp is {options.tp_size}, but the model has only {heads} attention heads.")
    if options.enable_return_routed_experts and not model.moe_layers:
        raise UsageError("--enable-return-routed-experts needs a model that has experts.")
    if options.kv_cache_dtype.startswith("fp8") and any(shape.rope_dim for shape in model.attention_shapes()):
        raise UsageError(f"--kv-cache-dtype {options.kv_cache_dtype} is not supported for latent attention.")
    if options.speculative_algorithm and model.state_caches():
        raise UsageError(
            "--speculative-algorithm is not supported for a gated delta net, whose state cannot go back "
            "behind a wrong draft."
        )
    check_kv_scales(checkpoint, options.kv_cache_dtype)
    device = choose_device(options.device)
    if device == "cuda" and options.kv_cache_dtype == "fp8_e4m3" and not reads_e4m3():
        raise UsageError("--kv-cache-dtype fp8_e4m3 needs a card from Ada on. Use fp8_e5m2.")
    return replace(options, device=device)


def start_backend(checkpoint: Checkpoint, options: EngineOptions, tp_group: TensorParallelGroup) -> Backend:
    """Start this rank's backend. All ranks must call this together, with options from `resolve_options`."""
    if options.device == "cpu":
        return start_on_cpu(checkpoint, options, tp_group)
    prepare_compilers()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.cuda.mem_get_info)  # makes the CUDA context while the GPU libraries are imported
        from nibbleflow.engine.backends.gpu import start_on_gpu
    return start_on_gpu(checkpoint, options, tp_group)
