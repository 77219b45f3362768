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


class StateShape(NamedTuple):
    """One rank's heads of a gated delta net, with any padding. Each request has a state, of a fixed size."""

    heads: int  # of values
    key_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def channels(self) -> int:
        """The convolution's channels, which are those of the queries, the keys and the values."""
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def conv(self) -> tuple[int, int]:
        """The shape of the convolution's last inputs."""
        return self.conv_width - 1, self.channels

    @property
    def recurrent(self) -> tuple[int, int, int]:
        """The shape of the delta rule's matrices."""
        return self.heads, self.value_dim, self.key_dim
