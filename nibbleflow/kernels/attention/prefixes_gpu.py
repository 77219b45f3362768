"""Shared prefixes of many decode rows on our own kernel for Hopper, prefixes.cu."""

import torch

from nibbleflow.kernels.attention.cascade_gpu import PrefixKernel
from nibbleflow.kernels.attention.cascade_plan import ITEM_FIELDS, ROW_FIELDS
from nibbleflow.kernels.attention.prefill_gpu import fits_own_prefill, flash_kernel, scale_bits, tile_tokens
from nibbleflow.kernels.nvrtc_gpu import num_sms
from nibbleflow.models.caches import AttentionShape


def make_prefix_kernel(shape: AttentionShape, kv_dtype: torch.dtype) -> PrefixKernel | None:
    """Return the kernel if it suits this layer, cache and card. Its first launch compiles it."""
    if shape.window or not fits_own_prefill(shape, kv_dtype):
        return None
    scale = scale_bits(shape)

    def launch(*tensors: torch.Tensor) -> None:
        kernel = flash_kernel("prefixes", shape, item_fields=ITEM_FIELDS, row_fields=ROW_FIELDS)
        kernel.launch(grid=(num_sms(), 1), tensors=tensors, ints=(scale,))

    return PrefixKernel(launch, tile_tokens(shape), divided_heads=shape.kv_heads)
