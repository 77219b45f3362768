"""The KV cache's dtype and memory."""

import math
from itertools import accumulate, pairwise

import torch

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.checkpoint.tensors import read_slice
from nibbleflow.engine.memory.saver import MemorySaver
from nibbleflow.engine.options import KV_CACHE, CacheType, EngineOptions
from nibbleflow.engine.pages import SCRATCH_PAGE
from nibbleflow.engine.routed_experts import recorded_bytes_per_token
from nibbleflow.errors import UnsupportedError
from nibbleflow.kernels.rope import PAGE_SIZE, LayerCache
from nibbleflow.models.architecture import Architecture
from nibbleflow.models.sharding import Rank

KV_CACHE_DTYPES = {"bf16": torch.bfloat16, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def allocate_cache(
    model: Architecture, rank: Rank, num_pages: int, dtype: torch.dtype, memory: MemorySaver
) -> dict[int, LayerCache]:
    """Allocate each layer's keys and values."""
    shapes = model.paged_caches(rank)
    page_shapes = [
        (shape.kv_heads, PAGE_SIZE, width)
        for shape in shapes.values()
        for width in (shape.key_dim, shape.head_dim)
    ]
    page_bytes = [math.prod(shape) * dtype.itemsize for shape in page_shapes]
    starts = list(accumulate((num_pages * size for size in page_bytes), initial=0))
    # A trainer sends weights while the cache is released, and their canary needs the scratch page.
    scratch_pages = [
        range(start + SCRATCH_PAGE * size, start + (SCRATCH_PAGE + 1) * size)
        for start, size in zip(starts, page_bytes, strict=False)
    ]
    raw = memory.zeros(KV_CACHE, starts[-1], kept=scratch_pages)
    tensors = [
        raw[start:end].view(dtype).view(num_pages, *shape)
        for (start, end), shape in zip(pairwise(starts), page_shapes, strict=True)
    ]
    return dict(zip(shapes, map(LayerCache, tensors[::2], tensors[1::2]), strict=True))


def bytes_per_token(model: Architecture, rank: Rank, dtype: torch.dtype, options: EngineOptions) -> int:
    """Return the size of one token's keys and values in all layers, with any record of its experts."""
    record_bytes = recorded_bytes_per_token(model) if options.enable_return_routed_experts else 0
    return (
        sum(shape.elements_per_token for shape in model.paged_caches(rank).values()) * dtype.itemsize
        + record_bytes
    )


def check_kv_scales(checkpoint: Checkpoint, kv_cache_dtype: CacheType) -> None:
    """Raise UnsupportedError if an E4M3 cache would clip this checkpoint's keys or values.

    The cache holds them unscaled, and a stored scale above 1 says that they exceed E4M3's range.
    """
    if kv_cache_dtype != "fp8_e4m3":
        return
    for name in checkpoint.tensors:
        if name.endswith((".k_scale", ".v_scale")) and (read_slice(checkpoint, [name], 0, 1024) > 1).any():
            raise UnsupportedError(
                f"{name} is above 1, so an fp8_e4m3 cache would clip. Use --kv-cache-dtype fp8_e5m2 or bf16."
            )
