"""Grouped-query attention over a paged KV cache."""

from collections.abc import Iterator
from dataclasses import dataclass

from nibbleflow.models.caches import AttentionShape
from nibbleflow.models.parameters import Parameter, Site
from nibbleflow.models.parts.rope import PROPORTIONAL, Rope
from nibbleflow.models.sharding import Rank, Slice, Slices


@dataclass(frozen=True)
class GQA:
    """Self-attention in which groups of query heads share a KV head."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm_epsilon: float | None = None  # set if each head's queries and keys are normalized
    is_qk_norm_zero_centred: bool = False
    has_value_norm: bool = False  # an RMSNorm without a weight, on each head's values
    has_output_gate: bool = False  # whose rows follow each head's own in the queries' projection
    scale: float | None = None  # of the scores, if not one over the root of head_dim
    window: int | None = None  # how many tokens a query sees, counting its own
    module: str = "self_attn"
    # Or one, fused. Or two, in which case the keys' projection gives the values too.
    qkv_modules: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    output_module: str = "o_proj"
    qk_norm_modules: tuple[str, str] = ("q_norm", "k_norm")

    @property
    def rotary_dim(self) -> int:
        """How many of a head's leading dimensions RoPE turns."""
        if self.rope is None or self.rope.rope_type == PROPORTIONAL:
            return self.head_dim
        return int(self.head_dim * self.rope.partial_rotary_factor)

    def validate(self) -> None:
        """Raise ValueError for sizes that no model can have."""
        if self.heads % self.kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if self.head_dim % 2 or not self.head_dim:
            raise ValueError("head_dim must be even")
        if self.rotary_dim % 2 or not 0 < self.rotary_dim <= self.head_dim:
            raise ValueError("partial_rotary_factor must leave an even number of a head's dimensions")

    def cache(self, rank: Rank) -> AttentionShape:
        query_heads, kv_heads = self._heads_of(rank)
        scale = self.scale or self.head_dim**-0.5
        return AttentionShape(query_heads.size, kv_heads.size, self.head_dim, scale, self.window)

    def parameters(self, layer: Site) -> Iterator[Parameter]:
        site = layer.within(self.module)
        query_heads, kv_heads = self._heads_of(site.rank)
        queries = query_heads.scaled(self.head_dim)
        if len(self.qkv_modules) == 1:
            keys = kv_heads.scaled(self.head_dim, offset=self.heads * self.head_dim)
            values = kv_heads.scaled(self.head_dim, offset=(self.heads + self.kv_heads) * self.head_dim)
            outputs: list[Slices] = [(queries, keys, values)]
        else:
            keys = kv_heads.scaled(self.head_dim)
            with_gates = queries.scaled(2 if self.has_output_gate else 1)
            outputs = [(with_gates,), (keys,), (keys,)]
            outputs = outputs[: len(self.qkv_modules)]
        yield from site.column_parallel(
            "qkv", dict(zip(self.qkv_modules, outputs, strict=True)), self.qkv_bias
        )
        yield from site.row_parallel("output", self.output_module, queries, self.output_bias)
        if self.qk_norm_epsilon:
            yield site.norm(
                "qk_norm", dict.fromkeys(self.qk_norm_modules, self.head_dim), self.is_qk_norm_zero_centred
            )

    def _heads_of(self, rank: Rank) -> tuple[Slice, Slice]:
        """Return a rank's query heads and its KV heads."""
        # With more ranks than KV heads, several hold the same one and divide its query heads.
        replicas = max(1, rank.total // self.kv_heads)
        group_size = self.heads // self.kv_heads
        kv_heads = Rank(rank.number // replicas, rank.total // replicas).partition(self.kv_heads)
        within_group = Rank(rank.number % replicas, replicas).partition(group_size)
        if replicas == 1:
            return kv_heads.scaled(group_size), kv_heads
        if kv_heads.stop == kv_heads.start:  # this rank holds only padding
            return Slice(0, 0, within_group.size), kv_heads
        return within_group.scaled(1, offset=kv_heads.start * group_size), kv_heads
