"""Attention on a GPU: one kernel for prefill chunks, and the cascade kernels for decode rows."""

from typing import Protocol

import torch

from nibbleflow.kernels.attention.cascade_gpu import CascadeAttention
from nibbleflow.kernels.attention.interface import Attend, AttendInto, AttentionPlan
from nibbleflow.kernels.attention.prefill_gpu import OwnPrefillAttention, fits_own_prefill
from nibbleflow.kernels.rope import LayerCache
from nibbleflow.models.caches import AttentionShape


class Prefill(Protocol):
    """Attention for prefill chunks."""

    def prepare(self, plan: AttentionPlan) -> AttendInto:
        """Plan one step's chunks, and return the function that runs them."""


def has_prefill(shape: AttentionShape, kv_dtype: torch.dtype) -> bool:
    """Say whether there is a kernel. Before Blackwell, there is none for wide heads on an 8-bit cache."""
    return shape.head_dim <= 256 or kv_dtype.itemsize > 1


def make_prefill(shape: AttentionShape, device: torch.device, kv_dtype: torch.dtype) -> Prefill:
    """Build the prefill attention that suits a shape."""
    if fits_own_prefill(shape, kv_dtype):
        return OwnPrefillAttention(shape, device)
    from nibbleflow.kernels.attention import flashinfer_gpu  # most models never need it

    if shape.rope_dim:
        return flashinfer_gpu.LatentPrefillAttention(shape, device)
    return flashinfer_gpu.PrefillAttention(shape, device, kv_dtype)


class GpuAttention:
    """The default GPU attention backend, which runs decode and prefill in separate kernels."""

    def __init__(self, prefill: Prefill, decode: CascadeAttention) -> None:
        self._prefill = prefill
        self._decode = decode

    def prepare(self, plan: AttentionPlan, num_decodes: int) -> Attend:
        """Plan one step, and return the function that every layer calls."""
        decode = self._decode.prepare(plan, num_decodes) if num_decodes else None
        prefill = self._prefill.prepare(plan) if len(plan.prompts.lengths) else None

        def attend(queries: torch.Tensor, cache: LayerCache) -> torch.Tensor:
            out = queries.new_empty(*queries.shape[:2], cache.values.shape[3])
            if decode:
                decode(queries, cache, out)
            if prefill:
                prefill(queries[num_decodes:], cache, out[num_decodes:])
            return out

        return attend
