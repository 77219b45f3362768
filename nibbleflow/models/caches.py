"""What a layer's mixer remembers of a request's earlier tokens, in one rank's sizes."""

from typing import NamedTuple


class AttentionShape(NamedTuple):
    """One rank's heads, with any padding. The paged cache has a key and a value for each token and KV head.

    With `rope_dim` the attention is latent. All heads then share one value, which also serves as the key's
    first `head_dim` dimensions, and the cache's keys hold only the `rope_dim` dimensions after those.
    """

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # how many tokens a query sees, counting its own
    rope_dim: int = 0

    @property
    def key_dim(self) -> int:
        """The width of a cached key."""
        return self.rope_dim or self.head_dim

    @property
    def elements_per_token(self) -> int:
        return self.kv_heads * (self.key_dim + self.head_dim)
