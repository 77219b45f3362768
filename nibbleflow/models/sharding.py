"""Divides a dimension among tensor-parallel ranks. Where a size does not divide, shards are padded."""

from typing import NamedTuple

MLP_WIDTH_MULTIPLE = 32  # MLPs are split at multiples of this, which keeps NVFP4's blocks whole


class Slice(NamedTuple):
    """A range of an unsharded dimension that one rank holds."""

    start: int
    stop: int
    size: int  # with padding

    def scaled(self, factor: int, offset: int = 0) -> "Slice":
        """Convert to a finer unit, as from heads to rows, and then move by `offset`."""
        return Slice(offset + self.start * factor, offset + self.stop * factor, self.size * factor)


Slices = tuple[Slice, ...]  # laid end to end; none at all keeps everything


class Rank(NamedTuple):
    """One of the tensor-parallel ranks. The default is the only one, which holds the whole model."""

    number: int = 0
    total: int = 1

    @property
    def is_sharded(self) -> bool:
        return self.total > 1

    def partition(self, size: int, multiple: int = 1) -> Slice:
        """Return this rank's share of `size`. If there are several, shares round up to `multiple`."""
        share = -(-size // (self.total * multiple)) * multiple if self.is_sharded else size
        return Slice(min(self.number * share, size), min((self.number + 1) * share, size), share)


WHOLE = Rank()
