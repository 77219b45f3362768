"""FlashInfer's attention for prefill chunks, for the layers, caches and cards that our own kernel lacks."""

import flashinfer
import torch

from nibbleflow.kernels.attention.interface import AttendInto, AttentionPlan
from nibbleflow.kernels.rope import PAGE_SIZE, LayerCache
from nibbleflow.kernels.upload import IntArray
from nibbleflow.models.caches import AttentionShape

WORKSPACE_BYTES = 384 << 20
NUM_WRAPPERS = 2  # planning writes a pinned buffer that the step before may not have read yet


class PrefillAttention:
    """FlashInfer's paged prefill attention."""

    def __init__(
        self, shape: AttentionShape, device: torch.device, kv_dtype: torch.dtype = torch.bfloat16
    ) -> None:
        self._shape = shape
        self._kv_dtype = kv_dtype
        workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._wrappers = [
            flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend="fa2")
            for _ in range(NUM_WRAPPERS)
        ]

    def prepare(self, plan: AttentionPlan, causal: bool = True) -> AttendInto:
        """Plan one step's chunks, and return the function that runs them."""
        self._wrappers.reverse()
        wrapper = self._wrappers[0]
        shape = self._shape
        prompts = plan.prompts
        last_page_lengths = (prompts.lengths - 1) % PAGE_SIZE + 1
        wrapper.plan(
            _pinned(plan.prompt_starts),
            _pinned(prompts.starts),
            _pinned(prompts.pages),
            _pinned(last_page_lengths),
            shape.heads,
            shape.kv_heads,
            shape.head_dim,
            PAGE_SIZE,
            causal=causal,
            sm_scale=shape.scale,
            window_left=shape.window - 1 if shape.window else -1,
            q_data_type=torch.bfloat16,
            kv_data_type=self._kv_dtype,
        )
        return lambda queries, cache, out: wrapper.run(queries, tuple(cache), out=out, enable_pdl=False)


class LatentPrefillAttention:
    """FlashInfer's paged latent attention."""

    def __init__(self, shape: AttentionShape, device: torch.device) -> None:
        self._shape = shape
        workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._wrappers = [
            flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace, backend="fa2")
            for _ in range(NUM_WRAPPERS)
        ]

    def prepare(self, plan: AttentionPlan) -> AttendInto:
        """Plan one step's chunks, and return the function that runs them."""
        self._wrappers.reverse()
        wrapper = self._wrappers[0]
        shape = self._shape
        wrapper.plan(
            _pinned(plan.prompt_starts),
            _pinned(plan.prompts.starts),
            _pinned(plan.prompts.pages),
            _pinned(plan.prompts.lengths),
            shape.heads,
            shape.head_dim,
            shape.rope_dim,
            PAGE_SIZE,
            causal=True,
            sm_scale=shape.scale,
            q_data_type=torch.bfloat16,
            kv_data_type=torch.bfloat16,
        )

        def attend(queries: torch.Tensor, cache: LayerCache, out: torch.Tensor) -> None:
            latent_queries, rope_queries = queries.split([shape.head_dim, shape.rope_dim], dim=2)
            wrapper.run(latent_queries, rope_queries, cache.values[:, 0], cache.keys[:, 0], out=out)

        return attend


def _pinned(array: IntArray) -> torch.Tensor:
    return torch.tensor(array, dtype=torch.int32).pin_memory()
