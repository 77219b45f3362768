"""The KV cache's dtype and shape."""

import torch

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.checkpoint.tensors import read_slice
from nibbleflow.engine.options import CacheType
from nibbleflow.errors import UnsupportedError
from nibbleflow.kernels.rope import PAGE_SIZE
from nibbleflow.models.architecture import Architecture

KV_CACHE_DTYPES = {"bf16": torch.bfloat16, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def cache_shape(model: Architecture, num_pages: int) -> tuple[int, ...]:
    """Return the shape of the whole KV cache. Its second dimension is keys, then values."""
    return model.layers, 2, num_pages, model.kv_heads, PAGE_SIZE, model.head_dim


def bytes_per_token(model: Architecture, dtype: torch.dtype) -> int:
    """Return the size of one token's keys and values in all layers."""
    return 2 * model.layers * model.kv_heads * model.head_dim * dtype.itemsize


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
