"""Chooses the device, and builds the arena, the model and the KV cache on it."""

import logging
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.engine.kv_cache import CACHE_TYPES, bytes_per_token, cache_shape, require_fitting_scales
from nibbleflow.engine.layers.decoder import Decoder, Parts
from nibbleflow.engine.layers.rotary import angle_table
from nibbleflow.engine.options import Device, EngineOptions
from nibbleflow.engine.parallel.ranks import Ranks
from nibbleflow.engine.runner import Runner
from nibbleflow.engine.scheduler import Limits
from nibbleflow.engine.weights.arena import Arena
from nibbleflow.engine.weights.layout import Layout
from nibbleflow.engine.weights.share import Share
from nibbleflow.errors import NibbleflowError, UnsupportedError, UsageError
from nibbleflow.kernels.attention.reference import TokenwiseAttention, TorchAttention
from nibbleflow.kernels.gemm.linear import DenseMatrix, TiledMatrix
from nibbleflow.kernels.rope import PAGE, LayerCache
from nibbleflow.kernels.suite import cpu_kernels
from nibbleflow.models.architecture import Architecture

log = logging.getLogger(__name__)
CPU_CACHE_BYTES = 4 << 30
GPU_HEAD_DIMS = (64, 128, 256)


class Backend(NamedTuple):
    arena: Arena
    runner: Runner
    limits: Limits
    identity: str
    path: dict[str, Any]  # what runs where, for the log and /get_model_info


def settle(checkpoint: Checkpoint, options: EngineOptions) -> EngineOptions:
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


def start_backend(checkpoint: Checkpoint, options: EngineOptions, ranks: Ranks) -> Backend:
    """Every rank calls this at once, with settled options."""
    share = Share(checkpoint.description.architecture, ranks.rank, ranks.size)
    if options.device == "cpu":
        return _start_on_cpu(checkpoint, options, share, ranks)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.cuda.mem_get_info)  # makes the CUDA context while the GPU libraries are imported
        from nibbleflow.engine.backend_gpu import start_on_gpu
    return start_on_gpu(checkpoint, options, share, ranks)


def choose_device(wanted: Device, model: Architecture) -> Device:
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


def format_name(checkpoint: Checkpoint) -> str:
    return checkpoint.description.format.rpartition("_")[2]


def _start_on_cpu(checkpoint: Checkpoint, options: EngineOptions, share: Share, ranks: Ranks) -> Backend:
    model, cache_type = share.model, CACHE_TYPES.get(options.kv_cache_dtype, torch.float32)
    layout = Layout(checkpoint.description, share, torch.float32, False, options.emulate_w4a4)
    free = ranks.least(psutil.virtual_memory().available, "cpu")
    if (spare := free // ranks.size - layout.size) < 0:
        raise NibbleflowError(
            f"On a CPU this model takes {ranks.size * layout.size / 1e9:.1f} GB in fp32, and only "
            f"{free / 1e9:.1f} GB of memory is free. Use a GPU or a smaller model."
        )
    room = spare // 2 if options.max_total_tokens else min(spare // 4, CPU_CACHE_BYTES // ranks.size)
    limits = fit_limits(model, options, (256, 1024), room // bytes_per_token(model, cache_type))
    arena = Arena(layout, torch.device("cpu"), stage_on_gpu=False)
    identity, tensors = arena.load(checkpoint), arena.live.tensors
    matrix, attention = (
        (TiledMatrix, TokenwiseAttention) if options.deterministic else (DenseMatrix, TorchAttention)
    )
    angles, kernels = angle_table(model, limits.context), cpu_kernels(options.deterministic)
    decoder = Decoder(Parts(share, tensors, lambda name: matrix(tensors[name]), angles, kernels, ranks))
    shape = cache_shape(model, limits.pages)
    zeros = np.zeros(math.prod(shape) * cache_type.itemsize, np.uint8)  # take memory only as they are used
    caches = [LayerCache(*layer) for layer in torch.from_numpy(zeros).view(cache_type).view(shape)]
    path: dict[str, Any] = {
        "device": "cpu",
        "weights": f"{format_name(checkpoint)}, dequantized to fp32" if layout.widened else "fp32",
        "products": "torch, in tiles of one shape" if options.deterministic else "torch",
        "attention": "torch, a token at a time" if options.deterministic else "torch",
        "cuda_graphs": [],
        "staging": "host",
    }
    runner = Runner(decoder, attention(model.kv_heads, model.attention_scale), caches, limits)
    return Backend(arena, runner, limits, identity, path)
