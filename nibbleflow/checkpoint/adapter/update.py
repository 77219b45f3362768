"""What an adapter does to one parameter, and the arithmetic of it."""

from dataclasses import dataclass, replace
from typing import Self

import torch

CHUNK_ELEMENTS = 4 << 20


@dataclass(frozen=True)
class LowRank:
    """The term `scale * b @ a` of a matrix, or of each matrix in a stack of experts."""

    a: torch.Tensor  # [rank, inputs], after any dimension of experts
    b: torch.Tensor  # [outputs, rank], likewise
    scale: float
    transposed: bool  # whether the parameter is [inputs, outputs]
    magnitude: torch.Tensor | None = None  # DoRA's norm of each output's weights

    def of_expert(self, expert: int) -> Self:
        """Return the term of one matrix of a stack."""
        return replace(self, a=self.a[expert], b=self.b[expert])

    def add_to(self, values: torch.Tensor) -> None:
        """Change a parameter in place.

        Sums are taken in float64, so that their order, which differs between machines, is lost in rounding.
        """
        if values.ndim == 3:
            for expert, expert_values in enumerate(values):
                self.of_expert(expert).add_to(expert_values)
            return
        matrix = values.T if self.transposed else values
        a = self.a.double()
        num_rows = max(1, CHUNK_ELEMENTS // matrix.shape[1])
        for start in range(0, len(matrix), num_rows):
            rows = slice(start, start + num_rows)
            merged = torch.addmm(matrix[rows].double(), self.b[rows].double(), a, alpha=self.scale)
            if self.magnitude is not None:
                merged *= self.magnitude[rows, None].double() / merged.norm(dim=1, keepdim=True)
            matrix[rows] = merged


@dataclass
class Update:
    """The changes to one parameter, which are made in the order of these fields."""

    replacement: torch.Tensor | None = None
    low_rank: LowRank | None = None
    offset: torch.Tensor | None = None  # of a bias

    def of_expert(self, expert: int) -> "Update":
        """Return the changes to one expert of a stack."""
        return Update(
            None if self.replacement is None else self.replacement[expert],
            self.low_rank.of_expert(expert) if self.low_rank else None,
        )

    def apply(self, values: torch.Tensor) -> torch.Tensor:
        """Return the parameter's new values, in the type of the old ones, which may be overwritten."""
        if self.replacement is not None:
            values = self.replacement.to(values.dtype, copy=True)
        if self.low_rank:
            self.low_rank.add_to(values)
        if self.offset is not None:
            values = (values.double() + self.offset).to(values.dtype)
        return values

    def equals(self, other: "Update") -> bool:
        """Say whether two updates keep equal matrices equal, as those of a tied embedding and head must."""
        pairs = zip(self._terms(), other._terms(), strict=True)
        return all(
            mine is theirs or (mine is not None and theirs is not None and torch.equal(mine, theirs))
            for mine, theirs in pairs
        )

    def _terms(self) -> list[torch.Tensor | None]:
        term = self.low_rank
        if not term:
            return [self.replacement, None, None, None, None]
        left, right = (term.a.T, term.b.T) if term.transposed else (term.b, term.a)
        return [self.replacement, left, right, torch.tensor(term.scale), term.magnitude]
