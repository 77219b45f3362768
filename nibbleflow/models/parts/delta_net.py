"""The gated delta net, a linear attention that keeps a state of fixed size in place of keys and values."""

from collections.abc import Iterator
from dataclasses import dataclass

from nibbleflow.models.caches import StateShape
from nibbleflow.models.parameters import Parameter, Site
from nibbleflow.models.sharding import Rank, Slice, Slices


@dataclass(frozen=True)
class GatedDeltaNet:
    """A short causal convolution, the gated delta rule and a gated norm. Ranks divide the key heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    norm_epsilon: float
    # Whether all projections are stored as two tensors, in which each key head has its rows together.
    is_interleaved: bool = False

    def validate(self) -> None:
        """Raise ValueError for sizes that no model can have."""
        if self.value_heads % self.key_heads:
            raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")

    def cache(self, rank: Rank) -> StateShape:
        key_heads = rank.partition(self.key_heads).size
        return StateShape(key_heads * self._group, key_heads, self.key_dim, self.value_dim, self.conv_width)

    def parameters(self, layer: Site) -> Iterator[Parameter]:
        """State the tensors. Whatever is stored, the GEMMs give q, k, v and z, and then b and a."""
        site = layer.within("linear_attn")
        key_heads = site.rank.partition(self.key_heads)
        value_heads = key_heads.scaled(self._group)
        values = value_heads.scaled(self.value_dim)
        key_rows = self.key_heads * self.key_dim
        channels = (
            key_heads.scaled(self.key_dim),
            key_heads.scaled(self.key_dim, offset=key_rows),
            values.scaled(1, offset=2 * key_rows),
        )
        inputs = {"in_proj_qkv": channels, "in_proj_z": (values,)}
        gates: dict[str, Slices] = {"in_proj_b": (value_heads,), "in_proj_a": (value_heads,)}
        if self.is_interleaved:
            value_rows = self._group * self.value_dim
            inputs = {
                "in_proj_qkvz": _by_kind(key_heads, [self.key_dim, self.key_dim, value_rows, value_rows])
            }
            gates = {"in_proj_ba": _by_kind(key_heads, [self._group, self._group])}
        yield site.rows("inputs", inputs, site.hidden_size, quantizable=True)
        yield site.rows("gates", gates, site.hidden_size, quantizable=True, stays_dense=True)
        yield site.rows("conv", {"conv1d": channels}, self.conv_width, is_depthwise=True)
        for suffix in ("A_log", "dt_bias"):
            yield site.own().rows(suffix, {"": (value_heads,)}, None, suffix=suffix, is_float32=True)
        yield site.vector("output_norm", {"norm": self.value_dim})
        yield from site.row_parallel("output", "out_proj", values, has_bias=False)

    @property
    def _group(self) -> int:
        """The number of value heads that share a key head."""
        return self.value_heads // self.key_heads


def _by_kind(heads: Slice, sizes: list[int]) -> Slices:
    """Reorder rows that are stored head by head, with so many of each kind, into one run for each kind."""
    stride = sum(sizes)
    slices = []
    for kind, size in enumerate(sizes):
        starts = (head * stride + sum(sizes[:kind]) for head in range(heads.start, heads.stop))
        slices += [Slice(start, start + size, size) for start in starts]
        if padding := heads.size - (heads.stop - heads.start):
            slices.append(Slice(0, 0, padding * size))
    return tuple(slices)
