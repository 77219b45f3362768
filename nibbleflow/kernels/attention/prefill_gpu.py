"""Attention for prefill chunks on our own kernel for Hopper, prefill.cu."""

import math
from functools import cache

import numpy as np
import torch

from nibbleflow.kernels.attention.interface import AttendInto, AttentionPlan
from nibbleflow.kernels.attention.prefill_plan import list_tiles
from nibbleflow.kernels.nvrtc_gpu import CudaKernel, num_sms
from nibbleflow.kernels.portability import uses_portable_kernels
from nibbleflow.kernels.rope import LayerCache
from nibbleflow.models.caches import AttentionShape

TILE_HEADS = 128
HEAD_DIMS = (64, 128, 256)


def fits_own_prefill(shape: AttentionShape, kv_dtype: torch.dtype) -> bool:
    """Say whether the kernel runs this kind of layer and cache, on this card."""
    return (
        not uses_portable_kernels()
        and kv_dtype == torch.bfloat16
        and shape.head_dim in HEAD_DIMS
        and not shape.rope_dim
        and shape.heads // shape.kv_heads <= TILE_HEADS
    )


@cache
def flash_kernel(name: str, shape: AttentionShape, **more_defines: int) -> CudaKernel:
    """Compile one of the kernels that are built on flash.cuh."""
    defines = {
        "head_dim": shape.head_dim,
        "kv_heads": shape.kv_heads,
        "group": shape.heads // shape.kv_heads,
        "window": shape.window or 0,
    }
    return CudaKernel(name, defines | more_defines, threads=384)


def tile_tokens(shape: AttentionShape) -> int:
    """Return the number of query tokens in a tile of those kernels."""
    return TILE_HEADS // (shape.heads // shape.kv_heads)


def scale_bits(shape: AttentionShape) -> int:
    """Return the scale of the scores as those kernels take it."""
    return int(np.float32(shape.scale * math.log2(math.e)).view(np.int32))


class OwnPrefillAttention:
    """Plans and launches the kernel."""

    def __init__(self, shape: AttentionShape, device: torch.device) -> None:
        self._shape = shape
        self._device = device
        self._scale_bits = scale_bits(shape)

    def prepare(self, plan: AttentionPlan) -> AttendInto:
        """Upload one step's tiles, and return the function that runs them."""
        shape = self._shape
        kernel = flash_kernel("prefill", shape)
        host_tiles = list_tiles(plan, tile_tokens(shape))
        host_tables = np.concatenate([host_tiles.ravel(), plan.prompts.pages]).astype(np.int32)
        tables = torch.from_numpy(host_tables).pin_memory().to(self._device, non_blocking=True)
        pages = tables[host_tiles.size :]
        num_blocks = min(num_sms(), len(host_tiles) * shape.kv_heads)

        def attend(queries: torch.Tensor, cache: LayerCache, out: torch.Tensor) -> None:
            kernel.launch(
                grid=(num_blocks, 1),
                tensors=(queries, cache.keys, cache.values, out, tables, pages),
                ints=(len(host_tiles), self._scale_bits),
            )

        return attend
