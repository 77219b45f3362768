"""The tensors that an engine holds, fused as its GEMMs take them, and how a layer's parts state theirs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

from nibbleflow.models.sharding import Rank, Slice, Slices

HEAD = "lm_head"
# Each part of a fused weight: its module's name, with {} for the expert's number, and its rows.
FusedModules = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Parameter:
    """One rank's runtime tensor: its parts' rows, stacked, and once for each expert if there are any."""

    name: str
    parts: FusedModules
    columns: int | None = None  # None for a vector
    experts: int = 0
    suffix: str = "weight"
    quantizable: bool = False
    stays_dense: bool = False  # whether it is never rounded here, and is dequantized if it comes so
    transposed: bool = False  # whether it is stored as [columns, rows] when it is not quantized
    is_depthwise: bool = False  # whether it is a convolution, which is stored as [rows, 1, columns]
    is_zero_centred: bool = False  # whether it is stored as its difference from one
    is_float32: bool = False  # whether it is held so on every device
    # What this rank takes of each stored part's rows, and of their columns. None at all keeps everything.
    row_slices: tuple[Slices, ...] = ()
    column_slices: Slices = ()

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.parts)

    def slices(self, part_index: int) -> tuple[Slices, Slices]:
        """Return the slices that this rank takes of a stored part's rows, and of its columns."""
        return self.row_slices[part_index] if self.row_slices else (), self.column_slices

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape in which an unquantized module of this shape is stored."""
        if self.is_depthwise:
            return shape[0], 1, shape[1]
        return shape[::-1] if self.transposed else shape

    def part_rows(self) -> Iterator[tuple[str, slice]]:
        """Yield each part's name, and the slice of the fused rows that it fills."""
        start = 0
        for part, rows in self.parts:
            yield part, slice(start, start + rows)
            start += rows

    def modules_of(self, part: str) -> list[str]:
        """List a part's stored modules: one for each expert, or only one if there are no experts."""
        return [part.format(expert) for expert in range(self.experts or 1)]

    def modules(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yield each stored module with the shape of its unquantized tensor."""
        for part, rows in self.parts:
            shape = (rows,) if self.columns is None else (rows, self.columns)
            yield from ((module, shape) for module in self.modules_of(part))


@dataclass(frozen=True)
class Site:
    """Where in a model a part lies, and which rank's shard of it is wanted."""

    name: str  # what the names of its parameters begin with
    module: str  # what the names of its stored modules begin with
    hidden_size: int
    rank: Rank
    transposed: bool = False  # unquantized projections are stored as [inputs, outputs]
    experts: int = 0

    def within(self, module: str, name: str = "") -> Self:
        """Return the site of a submodule, whose parameters' names may have a prefix of their own."""
        return replace(
            self, name=self.name + name, module=f"{self.module}{module}." if module else self.module
        )

    def vector(self, name: str, sizes: Mapping[str, int], suffix: str = "weight") -> Parameter:
        """State a vector that every rank holds whole. It may join those of several modules."""
        parts = tuple((self.module + module, size) for module, size in sizes.items())
        return Parameter(self.name + name, parts, suffix=suffix)

    def own(self) -> Self:
        """Return the site of the tensors that belong to this module itself, and to no submodule."""
        return replace(self, module=self.module.removesuffix("."))

    def norm(self, name: str, sizes: Mapping[str, int], is_zero_centred: bool) -> Parameter:
        """State a norm's weight. Adding one to a zero-centred weight in 16 bits would lose its precision."""
        return replace(self.vector(name, sizes), is_zero_centred=is_zero_centred, is_float32=is_zero_centred)

    def rows(self, name: str, rows: Mapping[str, Slices], columns: int | None, **traits: Any) -> Parameter:
        """State a tensor of which this rank has these rows, in this order."""
        parts = tuple(
            (self.module + module, sum(span.size for span in spans)) for module, spans in rows.items()
        )
        is_in_order = all(
            first.stop == second.start for spans in rows.values() for first, second in pairwise(spans)
        )
        row_slices = () if is_in_order and not self.rank.is_sharded else tuple(rows.values())
        return Parameter(self.name + name, parts, columns, row_slices=row_slices, **traits)

    def replicated(self, name: str, sizes: Mapping[str, int]) -> Parameter:
        """State projections from the hidden states, fused, that every rank holds whole."""
        return self._matrix(name, self.vector(name, sizes).parts, self.hidden_size)

    def column_parallel(
        self, name: str, outputs: Mapping[str, Slices], has_bias: bool
    ) -> Iterator[Parameter]:
        """State projections from the hidden states, fused, of which each rank has these outputs."""
        yield self.rows(
            name,
            outputs,
            self.hidden_size,
            experts=self.experts,
            quantizable=True,
            transposed=self.transposed,
        )
        if has_bias:
            yield self.rows(f"{name}_bias", outputs, None, suffix="bias")

    def row_parallel(self, name: str, module: str, inputs: Slice, has_bias: bool) -> Iterator[Parameter]:
        """State a projection to the hidden states, of which each rank has these inputs."""
        matrix = self._matrix(name, ((self.module + module, self.hidden_size),), inputs.size)
        yield replace(matrix, column_slices=(inputs,) if self.rank.is_sharded else ())
        if has_bias:  # it is added once, after the all-reduce
            yield self.vector(f"{name}_bias", {module: self.hidden_size}, "bias")

    def _matrix(self, name: str, parts: FusedModules, columns: int) -> Parameter:
        return Parameter(
            self.name + name, parts, columns, self.experts, quantizable=True, transposed=self.transposed
        )
