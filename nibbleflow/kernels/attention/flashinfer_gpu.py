"""Attention on a GPU: FlashInfer for prefill chunks, and the cascade kernels for decode rows."""

import flashinfer
import torch

from nibbleflow.kernels.attention.cascade_gpu import CascadeAttention
from nibbleflow.kernels.attention.interface import Attend, AttentionPlan
from nibbleflow.kernels.rope import PAGE_SIZE, LayerCache
from nibbleflow.kernels.upload import IntArray

WORKSPACE_BYTES = 384 << 20


class PrefillAttention:
    """FlashInfer's paged prefill attention."""

    def __init__(
        self,
        device: torch.device,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        scale: float,
        kv_dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        self._num_heads = num_heads
        self._num_kv_heads = num_kv_heads
        self._head_dim = head_dim
        self._scale = scale
        self._kv_dtype = kv_dtype
        workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        # Planning writes a pinned buffer that the step before may not have read yet, so two alternate.
        self._wrappers = [
            flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend="fa2") for _ in range(2)
        ]

    def prepare(
        self, plan: AttentionPlan, causal: bool = True
    ) -> flashinfer.BatchPrefillWithPagedKVCacheWrapper:
        """Plan one step's prefill chunks, and return the wrapper that runs them."""

        def pinned(array: IntArray) -> torch.Tensor:
            return torch.tensor(array, dtype=torch.int32).pin_memory()

        self._wrappers.reverse()
        prompts = plan.prompts
        last_page_lengths = (prompts.lengths - 1) % PAGE_SIZE + 1
        self._wrappers[0].plan(
            pinned(plan.prompt_starts),
            pinned(prompts.starts),
            pinned(prompts.pages),
            pinned(last_page_lengths),
            self._num_heads,
            self._num_kv_heads,
            self._head_dim,
            PAGE_SIZE,
            causal=causal,
            sm_scale=self._scale,
            q_data_type=torch.bfloat16,
            kv_data_type=self._kv_dtype,
        )
        return self._wrappers[0]


class GpuAttention:
    """The default GPU attention backend, which runs decode and prefill in separate kernels."""

    def __init__(self, prefill: PrefillAttention, decode: CascadeAttention) -> None:
        self._prefill = prefill
        self._decode = decode

    def prepare(self, plan: AttentionPlan, num_decodes: int) -> Attend:
        """Plan one step, and return the function that every layer calls."""
        decode = self._decode.prepare(plan, num_decodes) if num_decodes else None
        prefill = self._prefill.prepare(plan) if len(plan.prompts.lengths) else None

        def attend(queries: torch.Tensor, cache: LayerCache) -> torch.Tensor:
            out = torch.empty_like(queries)
            if decode:
                decode(queries, cache, out)
            if prefill:
                prefill.run(queries[num_decodes:], tuple(cache), out=out[num_decodes:], enable_pdl=False)
            return out

        return attend
