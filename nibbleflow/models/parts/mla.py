"""DeepSeek's multi-head latent attention."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from nibbleflow.models.caches import AttentionShape
from nibbleflow.models.parameters import Parameter, Site
from nibbleflow.models.parts.rope import Rope
from nibbleflow.models.sharding import Rank

LATENT_NORM_EPSILON = 1e-6  # whatever `rms_norm_eps` says


@dataclass(frozen=True)
class MLA:
    """Attention whose keys and values all derive from one short vector for each token, the latent.

    Ranks divide the heads, and each caches every latent.
    """

    heads: int
    q_lora_rank: int | None  # None if the queries are projected in one step
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    rope: Rope
    rope_interleave: bool  # whether RoPE pairs neighbouring dimensions, and not those of two halves
    scale: float

    @property
    def rotary_dim(self) -> int:
        return self.qk_rope_head_dim

    def validate(self) -> None:
        """Raise ValueError for sizes that no model can have."""
        if self.qk_rope_head_dim % 2:
            raise ValueError("qk_rope_head_dim must be even")

    def cache(self, rank: Rank) -> AttentionShape:
        heads = rank.partition(self.heads).size
        return AttentionShape(heads, 1, self.kv_lora_rank, self.scale, rope_dim=self.qk_rope_head_dim)

    def parameters(self, layer: Site) -> Iterator[Parameter]:
        site = layer.within("self_attn")
        heads = site.rank.partition(self.heads)
        queries = (heads.scaled(self.qk_nope_head_dim + self.qk_rope_head_dim),)
        latent = {"kv_a_proj_with_mqa": self.kv_lora_rank + self.qk_rope_head_dim}
        if self.q_lora_rank:
            yield site.replicated("latents", {"q_a_proj": self.q_lora_rank} | latent)
            yield site.vector("query_norm", {"q_a_layernorm": self.q_lora_rank})
            of_query_latent = replace(site, hidden_size=self.q_lora_rank)
            yield from of_query_latent.column_parallel("queries", {"q_b_proj": queries}, has_bias=False)
        else:
            yield from site.column_parallel("queries", {"q_proj": queries}, has_bias=False)
            yield site.replicated("latents", latent)
        yield site.vector("latent_norm", {"kv_a_layernorm": self.kv_lora_rank})
        keys_and_values = (heads.scaled(self.qk_nope_head_dim + self.v_head_dim),)
        of_latent = replace(site, hidden_size=self.kv_lora_rank)
        (expansion,) = of_latent.column_parallel("expansion", {"kv_b_proj": keys_and_values}, has_bias=False)
        yield replace(expansion, stays_dense=True)  # its key half is applied transposed, to the queries
        yield from site.row_parallel("output", "o_proj", heads.scaled(self.v_head_dim), has_bias=False)
