"""The KV cache's type and shape."""

import torch

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.checkpoint.tensors import read_slice
from nibbleflow.engine.options import CacheType
from nibbleflow.errors import UnsupportedError
from nibbleflow.kernels.rope import PAGE_SIZE
from nibbleflow.models.architecture import Architecture

CACHE_TYPES = {"bf16": torch.bfloat16, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def cache_shape(model: Architecture, pages: int) -> tuple[int, ...]:
    return model.layers, 2, pages, model.kv_heads, PAGE_SIZE, model.head_dim


def bytes_per_token(model: Architecture, dtype: torch.dtype) -> int:
    return 2 * model.layers * model.kv_heads * model.head_dim * dtype.itemsize


def require_fitting_scales(checkpoint: Checkpoint, cache_type: CacheType) -> None:
    """Keys and values are held unscaled. A stored scale above 1 says that E4M3 would then clip them."""
    for name in checkpoint.tensors if cache_type == "fp8_e4m3" else ():
        if name.endswith((".k_scale", ".v_scale")) and (read_slice(checkpoint, [name], 0, 1024) > 1).any():
            raise UnsupportedError(
                f"{name} is above 1, so an fp8_e4m3 cache would clip. Use --kv-cache-dtype fp8_e5m2 or bf16."
            )
