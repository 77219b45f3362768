"""Shared prefixes of many decode rows on our own kernel for Hopper, prefixes.cu."""

import torch

from nibbleflow.kernels.attention.cascade_plan import ITEM_FIELDS, ROW_FIELDS
from nibbleflow.kernels.attention.prefill_gpu import TILE_HEADS, fits_own_prefill, flash_kernel, scale_bits
from nibbleflow.kernels.nvrtc_gpu import num_sms
from nibbleflow.models.caches import AttentionShape


class PrefixKernel:
    """Runs the work items of a cascade plan, on as many SMs as the plan gives them."""

    def __init__(self, shape: AttentionShape) -> None:
        self.tile_rows = TILE_HEADS // (shape.heads // shape.kv_heads)
        self._shape = shape
        self._scale_bits = scale_bits(shape)

    def launch(self, *tensors: torch.Tensor) -> None:
        """Launch on the tensors that `attend_prefixes` takes. The first launch compiles the kernel."""
        kernel = flash_kernel("prefixes", self._shape, item_fields=ITEM_FIELDS, row_fields=ROW_FIELDS)
        kernel.launch(grid=(num_sms(), 1), tensors=tensors, ints=(self._scale_bits,))


def make_prefix_kernel(shape: AttentionShape, kv_dtype: torch.dtype) -> PrefixKernel | None:
    """Build the kernel if it runs this kind of layer and cache, on this card."""
    return PrefixKernel(shape) if fits_own_prefill(shape, kv_dtype) and not shape.window else None
