"""Chooses the device, and builds the arena, the model and the KV cache on it."""

import logging
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from nibbleflow.checkpoint.architecture import Architecture
from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.engine.models.decoder import Decoder, Parts
from nibbleflow.engine.models.rotary import angle_table
from nibbleflow.engine.options import Device, EngineOptions
from nibbleflow.engine.runner import Runner
from nibbleflow.engine.scheduler import Limits
from nibbleflow.engine.weights.arena import Arena
from nibbleflow.engine.weights.layout import Layout
from nibbleflow.errors import NibbleflowError, UnsupportedError, UsageError
from nibbleflow.kernels.attention import TorchAttention
from nibbleflow.kernels.product import DenseMatrix
from nibbleflow.kernels.rope import PAGE, LayerCache
from nibbleflow.kernels.suite import Kernels

log = logging.getLogger(__name__)
CPU_CACHE_BYTES = 4 << 30
GPU_HEAD_DIMS = (64, 128, 256)


class Backend(NamedTuple):
    arena: Arena
    runner: Runner
    limits: Limits
    identity: str
    path: dict[str, Any]  # what runs where, for the log and /get_model_info


def start_backend(checkpoint: Checkpoint, options: EngineOptions) -> Backend:
    model = checkpoint.description.architecture
    if (options.context_length or 0) > model.usable_context:
        raise UsageError(
            f"--context-length is {options.context_length}; the model has {model.usable_context}."
        )
    if choose_device(options.device, model) == "cpu":
        return _start_on_cpu(checkpoint, options)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.cuda.mem_get_info)  # makes the CUDA context while the GPU libraries are imported
        from nibbleflow.engine.backend_gpu import start_on_gpu
    return start_on_gpu(checkpoint, options)


def choose_device(wanted: Device, model: Architecture) -> str:
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return "cpu"
    if not (obstacle := gpu_obstacle(model.head_dim)):
        return "cuda"
    if wanted == "cuda":
        raise UnsupportedError(f"Cannot run on the GPU: {obstacle}. Use --device cpu.")
    log.warning("Running on the CPU although there is a GPU: %s.", obstacle)
    return "cpu"


def device_kind(wanted: Device) -> str:
    """What an engine started now would run on, if the model suits it."""
    return "cpu" if wanted == "cpu" or gpu_obstacle(GPU_HEAD_DIMS[0]) else torch.cuda.get_device_name()


def gpu_obstacle(head_dim: int) -> str | None:
    if not torch.cuda.is_available():
        return "PyTorch sees no CUDA device"
    if missing := [name for name in ("flashinfer", "humming", "triton") if not find_spec(name)]:
        return f"{', '.join(missing)} missing; install nibbleflow with its `gpu` extra"
    if torch.cuda.get_device_capability() != (9, 0):
        return f"the kernels are for Hopper, and this is {torch.cuda.get_device_name()}"
    if head_dim not in GPU_HEAD_DIMS:
        return f"the attention kernels need a head_dim in {GPU_HEAD_DIMS}, and this model's is {head_dim}"
    return None


def fit_limits(model: Architecture, options: EngineOptions, defaults: tuple[int, int], tokens: int) -> Limits:
    """`defaults` are the running requests and the prefill chunk; `tokens` is what the KV memory can hold."""
    running, wanted = (
        options.max_running_requests or defaults[0],
        options.context_length or model.usable_context,
    )
    pages = min(tokens, options.max_total_tokens or tokens, running * (wanted + PAGE)) // PAGE
    if pages < 1:
        raise NibbleflowError(f"There is room for fewer than {PAGE} tokens of KV cache.")
    if pages * PAGE < wanted:
        log.warning("The KV cache limits the context to %d tokens instead of %d.", pages * PAGE, wanted)
    return Limits(min(wanted, pages * PAGE), running, options.chunked_prefill_size or defaults[1], pages + 1)


def cache_shape(model: Architecture, pages: int) -> tuple[int, ...]:
    return model.layers, 2, pages, model.kv_heads, PAGE, model.head_dim


def bytes_per_token(model: Architecture, dtype: torch.dtype) -> int:
    return 2 * model.layers * model.kv_heads * model.head_dim * dtype.itemsize


def _start_on_cpu(checkpoint: Checkpoint, options: EngineOptions) -> Backend:
    model = checkpoint.description.architecture
    layout = Layout(checkpoint.description, torch.float32, False, options.emulate_w4a4)
    spare = psutil.virtual_memory().available - layout.size
    if spare < 0:
        raise NibbleflowError(
            f"On a CPU this model takes {layout.size / 1e9:.1f} GB in fp32, and only "
            f"{(spare + layout.size) / 1e9:.1f} GB of memory is free. Use a GPU or a smaller model."
        )
    room = spare // 2 if options.max_total_tokens else min(spare // 4, CPU_CACHE_BYTES)
    limits = fit_limits(model, options, (256, 1024), room // bytes_per_token(model, torch.float32))
    arena = Arena(layout, torch.device("cpu"), stage_on_gpu=False)
    identity, tensors = arena.load(checkpoint), arena.live.tensors
    parts = Parts(
        model, tensors, lambda name: DenseMatrix(tensors[name]), angle_table(model, limits.context), Kernels()
    )
    cache = torch.from_numpy(
        np.zeros(cache_shape(model, limits.pages), np.float32)
    )  # takes memory only as used
    attention = TorchAttention(model.kv_heads, model.attention_scale)
    path: dict[str, Any] = {
        "device": "cpu",
        "weights": "NVFP4, dequantized to fp32" if layout.widened else "fp32",
        "products": "torch",
        "attention": "torch",
        "cuda_graphs": [],
        "staging": "host",
    }
    runner = Runner(Decoder(parts), attention, [LayerCache(*layer) for layer in cache], limits)
    return Backend(arena, runner, limits, identity, path)
