"""Starts the backend on a CPU, with the weights dequantized to fp32."""

import math
from typing import Any

import numpy as np
import psutil
import torch

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.engine.backends.backend import Backend, fit_limits, format_name
from nibbleflow.engine.kv_cache import CACHE_TYPES, bytes_per_token, cache_shape
from nibbleflow.engine.layers.decoder import Decoder, ModelResources
from nibbleflow.engine.layers.rotary import cos_sin_cache
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.parallel.group import TensorParallelGroup
from nibbleflow.engine.runner import Runner
from nibbleflow.engine.weights.arena import Arena
from nibbleflow.engine.weights.layout import Layout
from nibbleflow.engine.weights.sharding import ModelShard
from nibbleflow.errors import NibbleflowError
from nibbleflow.kernels.attention.reference import TokenwiseAttention, TorchAttention
from nibbleflow.kernels.gemm.linear import DeterministicLinear, TorchLinear
from nibbleflow.kernels.rope import LayerCache
from nibbleflow.kernels.suite import cpu_kernels

CPU_CACHE_BYTES = 4 << 30


def start_on_cpu(
    checkpoint: Checkpoint, options: EngineOptions, shard: ModelShard, ranks: TensorParallelGroup
) -> Backend:
    model = shard.model
    cache_type = CACHE_TYPES.get(options.kv_cache_dtype, torch.float32)
    layout = Layout(checkpoint.description, shard, torch.float32, False, options.emulate_w4a4)
    free = ranks.all_reduce_min(psutil.virtual_memory().available, "cpu")
    if (spare := free // ranks.size - layout.size) < 0:
        raise NibbleflowError(
            f"On a CPU this model takes {ranks.size * layout.size / 1e9:.1f} GB in fp32, and only "
            f"{free / 1e9:.1f} GB of memory is free. Use a GPU or a smaller model."
        )
    room = spare // 2 if options.max_total_tokens else min(spare // 4, CPU_CACHE_BYTES // ranks.size)
    limits = fit_limits(model, options, (256, 1024), room // bytes_per_token(model, cache_type))
    arena = Arena(layout, torch.device("cpu"), stage_on_gpu=False)
    identity = arena.load(checkpoint)
    tensors = arena.live.tensors
    matrix, attention = (
        (DeterministicLinear, TokenwiseAttention) if options.deterministic else (TorchLinear, TorchAttention)
    )
    cos_sin = cos_sin_cache(model, limits.context)
    kernels = cpu_kernels(options.deterministic)
    decoder = Decoder(
        ModelResources(shard, tensors, lambda name: matrix(tensors[name]), cos_sin, kernels, ranks)
    )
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
