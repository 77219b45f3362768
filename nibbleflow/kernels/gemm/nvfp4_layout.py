"""The layout in which GPU kernels read an NVFP4 matrix, which is Humming's."""

from typing import NamedTuple

import torch

from nibbleflow.kernels.integers import round_up

BLOCK = 16  # weights that share one FP8 scale
TILE_ROWS = 64


class Nvfp4Shape(NamedTuple):
    """The size of an NVFP4 weight matrix, and the shapes of the tensors that hold it."""

    experts: int  # 0 for a single matrix
    rows: int  # output features
    columns: int  # input features

    @property
    def padded(self) -> tuple[int, int]:
        """The rows and columns after Humming's padding."""
        return round_up(self.rows, 256), round_up(self.columns, 128)

    @property
    def codes(self) -> tuple[int, int, int]:
        """The codes' shape in int32 words. Each 16 columns of 64 rows lie together, in MMA register order."""
        return self.experts or 1, round_up(self.columns, 32) // BLOCK, round_up(self.rows, TILE_ROWS) * 2

    @property
    def scales(self) -> tuple[int, int, int]:
        """The block scales' shape: [experts or 1, blocks, rows], both padded."""
        return self.experts or 1, self.padded[1] // BLOCK, self.padded[0]


class Nvfp4Tensors(NamedTuple):
    """The tensors of an NVFP4 weight matrix, whose parts are the projections fused into it."""

    codes: torch.Tensor
    scales: torch.Tensor
    global_scale: torch.Tensor  # [experts or 1]
    relative_scales: torch.Tensor  # [experts or 1, parts]: each part's own global scale over `global_scale`
