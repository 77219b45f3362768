"""The shapes of an NVFP4 matrix as GPU kernels read it, which is Humming's layout."""

from typing import NamedTuple

import torch

BLOCK = 16
TILE_ROWS = 64


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Nvfp4Shape(NamedTuple):
    experts: int  # 0 for a single matrix
    rows: int
    columns: int

    @property
    def padded(self) -> tuple[int, int]:
        return _round_up(self.rows, 256), _round_up(self.columns, 128)

    @property
    def codes(self) -> tuple[int, int, int]:
        """Of int32 words. Each 16 columns of 64 rows lie together, in the order of an MMA's registers."""
        return self.experts or 1, _round_up(self.columns, 32) // BLOCK, _round_up(self.rows, TILE_ROWS) * 2

    @property
    def scales(self) -> tuple[int, int, int]:
        return self.experts or 1, self.padded[1] // BLOCK, self.padded[0]


class Nvfp4Tensors(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    global_scale: torch.Tensor  # [experts or 1]
    relative_scales: torch.Tensor  # [experts or 1, parts]: each part's own global scale over `global_scale`
