"""Starts the backend on a CPU, with the weights dequantized to fp32."""

from typing import Any

import psutil
import torch

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.engine.backends.backend import Backend, CacheBudget, fit_limits, format_name
from nibbleflow.engine.kv_cache import KV_CACHE_DTYPES, allocate_cache, bytes_per_token
from nibbleflow.engine.layers.decoder import Decoder
from nibbleflow.engine.layers.resources import ModelResources
from nibbleflow.engine.layers.rotary import cos_sin_caches
from nibbleflow.engine.memory.saver import MemorySaver
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.parallel.group import TensorParallelGroup
from nibbleflow.engine.routed_experts import make_record
from nibbleflow.engine.runner import ModelRunner
from nibbleflow.engine.state_cache import allocate_states, bytes_per_state
from nibbleflow.engine.weights.arena import Arena
from nibbleflow.engine.weights.layout import Layout
from nibbleflow.errors import NibbleflowError
from nibbleflow.kernels.attention.reference import TokenwiseAttention, TorchAttention
from nibbleflow.kernels.gemm.linear import DeterministicLinear, TorchLinear
from nibbleflow.kernels.suite import cpu_kernels

DEFAULT_CACHE_BYTES = 4 << 30  # the most that all ranks' KV caches take without --max-total-tokens
DEFAULT_RUNNING_REQUESTS = 256
DEFAULT_PREFILL_TOKENS = 1024


def start_on_cpu(checkpoint: Checkpoint, options: EngineOptions, tp_group: TensorParallelGroup) -> Backend:
    """Load this rank's shard of the model, and build its KV cache and runner."""
    model = checkpoint.description.architecture
    deterministic = options.deterministic
    cache_dtype = KV_CACHE_DTYPES.get(options.kv_cache_dtype, torch.float32)
    layout = Layout(checkpoint.description, tp_group.place, torch.float32, False, options)
    budget = CacheBudget(
        _cache_bytes(layout, options, tp_group),
        bytes_per_token(model, tp_group.place, cache_dtype, options),
        bytes_per_state(model, tp_group.place, torch.float32),
    )
    limits = fit_limits(model, options, budget, DEFAULT_RUNNING_REQUESTS, DEFAULT_PREFILL_TOKENS)

    device = torch.device("cpu")
    memory = MemorySaver(device, options)
    arena = Arena(layout, device, False, memory)
    weights_identity = arena.load(checkpoint)
    tensors = arena.live.tensors
    linear_class = DeterministicLinear if deterministic else TorchLinear
    resources = ModelResources(
        model=model,
        tensors=tensors,
        make_linear=lambda name: linear_class(tensors[name]),
        cos_sin_caches=cos_sin_caches(model, limits.context_length, device),
        kernels=cpu_kernels(deterministic),
        tp_group=tp_group,
    )
    decoder = Decoder(resources)

    kv_caches = allocate_cache(model, tp_group.place, limits.num_pages, cache_dtype, memory)
    states = allocate_states(model, tp_group.place, limits.num_states, torch.float32, memory)
    attention_class = TokenwiseAttention if deterministic else TorchAttention
    attention = {shape: attention_class(shape) for shape in model.attention_shapes(tp_group.place)}
    routed_experts = make_record(model, options, limits.num_pages, memory)
    runner = ModelRunner(decoder, attention, kv_caches, states, limits, routed_experts)

    execution: dict[str, Any] = {
        "device": "cpu",
        "weights": f"{format_name(layout)}, dequantized to fp32" if layout.dequantized_names else "fp32",
        "products": "torch, in tiles of one shape" if deterministic else "torch",  # the GEMMs
        "attention": "torch, a token at a time" if deterministic else "torch",
        "cuda_graphs": [],
        "staging": "host",
    }
    return Backend(arena, runner, limits, weights_identity, execution)


def _cache_bytes(layout: Layout, options: EngineOptions, tp_group: TensorParallelGroup) -> int:
    """Return the bytes for this rank's KV cache. Raise NibbleflowError if the weights do not fit."""
    world_size = tp_group.world_size
    free_bytes = tp_group.all_reduce_min(psutil.virtual_memory().available, "cpu")
    spare_bytes = free_bytes // world_size - layout.size
    if spare_bytes < 0:
        raise NibbleflowError(
            f"On a CPU this model takes {world_size * layout.size / 1e9:.1f} GB in fp32, and only "
            f"{free_bytes / 1e9:.1f} GB of memory is free. Use a GPU or a smaller model."
        )
    if options.max_total_tokens:
        return spare_bytes // 2
    return min(spare_bytes // 4, DEFAULT_CACHE_BYTES // world_size)
