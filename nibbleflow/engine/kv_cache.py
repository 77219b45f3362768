"""The KV cache's dtype and memory."""

import math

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
) -> list[LayerCache]:
    """Allocate each layer's keys and values, [pages, kv_heads, PAGE_SIZE, head_dim]."""
    heads = model.attention_shape(rank)
    page_shape = (heads.kv_heads, PAGE_SIZE, heads.head_dim)
    page_bytes = math.prod(page_shape) * dtype.itemsize
    num_bytes = len(model.layers) * 2 * num_pages * page_bytes
    # A trainer sends weights while the cache is released, and their canary needs the scratch page.
    starts = range(SCRATCH_PAGE * page_bytes, num_bytes, num_pages * page_bytes)
    raw = memory.zeros(KV_CACHE, num_bytes, kept=[range(start, start + page_bytes) for start in starts])
    cache = raw.view(dtype).view(len(model.layers), 2, num_pages, *page_shape)
    return [LayerCache(keys, values) for keys, values in cache]


def bytes_per_token(model: Architecture, rank: Rank, dtype: torch.dtype, options: EngineOptions) -> int:
    """Return the size of one token's keys and values in all layers, with any record of its experts."""
    record_bytes = recorded_bytes_per_token(model) if options.enable_return_routed_experts else 0
    heads = model.attention_shape(rank)
    return 2 * len(model.layers) * heads.kv_heads * heads.head_dim * dtype.itemsize + record_bytes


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
