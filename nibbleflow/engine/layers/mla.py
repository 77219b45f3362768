"""Runs multi-head latent attention."""

import torch

from nibbleflow.engine.layers.forward_batch import ForwardBatch
from nibbleflow.engine.layers.norm import AddNorm
from nibbleflow.engine.layers.resources import ModelResources, Update, split_fused
from nibbleflow.kernels.latent import LatentRope
from nibbleflow.models.parts.mla import LATENT_NORM_EPSILON, MLA


class LatentAttention:
    """Attention on the cached latents themselves, for this rank's heads.

    No key or value is ever expanded. Each query is taken into the latents' space, and each output back.
    """

    def __init__(self, resources: ModelResources, spec: MLA, prefix: str) -> None:
        self.kernels = resources.kernels
        self.tp_group = resources.tp_group
        self.spec = spec
        self.shape = spec.cache(resources.tp_group.place)
        self.latents_proj = resources.linear(f"{prefix}latents")
        self.query_proj = resources.linear(f"{prefix}queries")
        self.o_proj = resources.linear(f"{prefix}output")
        self.query_norm = (
            AddNorm(resources, f"{prefix}query_norm", LATENT_NORM_EPSILON) if spec.q_lora_rank else None
        )
        self.latent_norm = AddNorm(resources, f"{prefix}latent_norm", LATENT_NORM_EPSILON)
        self.latent_rounding = resources.input_rounding(f"{prefix}expansion")
        expansion = resources.tensors[f"{prefix}expansion"].unflatten(0, (self.shape.heads, -1))
        self.key_expansion, self.value_expansion = expansion.split(
            [spec.qk_nope_head_dim, spec.v_head_dim], 1
        )
        self.rope = LatentRope(resources.cos_sin_caches[spec], spec.rope_interleave)

    def forward(self, hidden_states: torch.Tensor, forward_batch: ForwardBatch, layer: int) -> Update:
        """Write the tokens' latents to the cache, and attend."""
        spec = self.spec
        cache = forward_batch.kv_caches[layer]
        projected, compressed = self._project(hidden_states)
        plain_queries, rope_queries = projected.split([spec.qk_nope_head_dim, spec.qk_rope_head_dim], dim=2)
        latents, rope_keys = compressed.split([spec.kv_lora_rank, spec.qk_rope_head_dim], dim=1)
        latents = self.latent_norm.forward(latents.contiguous())
        if self.latent_rounding:
            latents = self.latent_rounding(latents)

        queries = projected.new_empty(*projected.shape[:2], spec.kv_lora_rank + spec.qk_rope_head_dim)
        self.kernels.per_head_gemm(plain_queries, self.key_expansion.mT, queries[..., : spec.kv_lora_rank])
        self.kernels.rope_and_store_latent(
            rope_queries,
            rope_keys,
            latents,
            self.rope,
            forward_batch.positions,
            forward_batch.slot_mapping,
            cache,
            queries[..., spec.kv_lora_rank :],
        )
        attended = forward_batch.attend[self.shape](queries, cache)
        values = attended.new_empty(*attended.shape[:2], spec.v_head_dim)
        self.kernels.per_head_gemm(attended, self.value_expansion, values)
        return Update(self.tp_group.all_reduce(self.o_proj.forward(values.flatten(1))))

    def _project(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the queries [tokens, heads, width], and each token's latent with its RoPE key."""
        compressed = self.latents_proj.forward(hidden_states)
        query_inputs = hidden_states
        if self.query_norm:
            query_inputs, compressed = split_fused(compressed, len(self.query_norm.weight), self.latents_proj)
            query_inputs = self.query_norm.forward(query_inputs.contiguous())
        return self.query_proj.forward(query_inputs).unflatten(1, (self.shape.heads, -1)), compressed
