"""Attention on a GPU: FlashInfer for chunks of prompts, and the cascade kernels for decoding rows."""

import flashinfer
import torch

from nibbleflow.kernels.attention.cascade_gpu import CascadeAttention
from nibbleflow.kernels.attention.interface import Attend, AttentionPlan
from nibbleflow.kernels.rope import PAGE_SIZE, LayerCache
from nibbleflow.kernels.upload import Ints

WORKSPACE_BYTES = 384 << 20


class PrefillAttention:
    def __init__(
        self,
        device: torch.device,
        heads: int,
        kv_heads: int,
        head_dim: int,
        scale: float,
        cache_type: torch.dtype = torch.bfloat16,
    ) -> None:
        self._shape = (heads, kv_heads, head_dim, PAGE_SIZE)
        self._scale = scale
        self._cache_type = cache_type
        workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        # Planning writes a pinned buffer that the step before may not have read yet, so two take turns.
        self._wrappers = [
            flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend="fa2") for _ in range(2)
        ]

    def prepare(
        self, plan: AttentionPlan, causal: bool = True
    ) -> flashinfer.BatchPrefillWithPagedKVCacheWrapper:
        def pinned(array: Ints) -> torch.Tensor:
            return torch.tensor(array, dtype=torch.int32).pin_memory()

        self._wrappers.reverse()
        prompts = plan.prompts
        self._wrappers[0].plan(
            *map(
                pinned,
                (plan.prompt_starts, prompts.starts, prompts.pages, (prompts.lengths - 1) % PAGE_SIZE + 1),
            ),
            *self._shape,
            causal=causal,
            sm_scale=self._scale,
            q_data_type=torch.bfloat16,
            kv_data_type=self._cache_type,
        )
        return self._wrappers[0]


class GpuAttention:
    def __init__(self, prompts: PrefillAttention, decoding: CascadeAttention) -> None:
        self._prompts = prompts
        self._decoding = decoding

    def prepare(self, plan: AttentionPlan, rows: int) -> Attend:
        decode = self._decoding.prepare(plan, rows) if rows else None
        prefill = self._prompts.prepare(plan) if len(plan.prompts.lengths) else None

        def attend(queries: torch.Tensor, cache: LayerCache) -> torch.Tensor:
            out = torch.empty_like(queries)
            if decode:
                decode(queries, cache, out)
            if prefill:
                prefill.run(queries[rows:], tuple(cache), out=out[rows:], enable_pdl=False)
            return out

        return attend
