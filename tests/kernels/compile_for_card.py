"""Compiles the largest Triton kernels for a card that is not here, and prints their shared memory.

Its argument is a compute capability, such as 86. Nothing is launched.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from nibbleflow.engine.batch import dummy_inputs
from nibbleflow.kernels import latent_gpu
from nibbleflow.kernels.attention.cascade_gpu import CascadeAttention
from nibbleflow.kernels.attention.deterministic_gpu import DeterministicAttention
from nibbleflow.kernels.gemm.linear_gpu import TritonLinear
from nibbleflow.kernels.rope import PAGE_SIZE, LayerCache
from nibbleflow.kernels.routing import ExpertGroups, Routing
from nibbleflow.models.caches import AttentionShape

SHAPES = [
    AttentionShape(32, 4, 128, 0.1),
    AttentionShape(16, 2, 256, 0.1, window=1024),
    AttentionShape(16, 2, 512, 0.1),
    AttentionShape(16, 1, 512, 0.1, rope_dim=64),
]
CPU = torch.device("cpu")
shared_bytes = {}


def compile_only(kernel, grid):
    def run(*arguments, **named):
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **named)
        sizes = {name: value for name, value in named.items() if "BLOCK" in name or "DIM" in name}
        shared_bytes[f"{kernel.fn.__name__} {sizes}"] = compiled.metadata.shared

    return run


def empty(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def compile_attention(shape):
    cache = LayerCache(
        *(empty(1, shape.kv_heads, PAGE_SIZE, width) for width in (shape.key_dim, shape.head_dim))
    )
    queries = empty(64, shape.heads, shape.head_dim + shape.rope_dim)
    cascade = CascadeAttention(shape, CPU, 64, 4)
    cascade._partials = cascade._partials.bfloat16()
    for rows in (1, 3, 64):
        cascade.prepare(dummy_inputs(rows).attention, rows)(queries, cache, queries)
    DeterministicAttention(shape, CPU, 64, 4, 64).prepare(dummy_inputs(4, 1).attention, 4)(queries, cache)


def compile_gemms():
    for tokens, rows in ((1, 8192), (1, 512), (64, 512), (64, 16384), (1024, 2048), (4096, 2048)):
        TritonLinear(empty(rows, 1024)).forward(empty(tokens, 1024))
    for tokens in (4, 64, 512):
        groups = ExpertGroups(empty(4, tokens, dtype=torch.int32), empty(4, dtype=torch.int32))
        routing = Routing(empty(tokens, 2, dtype=torch.int32), None, groups)
        TritonLinear(empty(4, 256, 1024)).forward_experts(empty(tokens, 1024), routing)
    latent_gpu.per_head_gemm(empty(64, 16, 512), empty(16, 128, 512), empty(64, 16, 128))


if __name__ == "__main__":
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
        )
    )
    triton.JITFunction.__getitem__ = compile_only
    for each in SHAPES:
        compile_attention(each)
    compile_gemms()
    print(json.dumps(shared_bytes))
