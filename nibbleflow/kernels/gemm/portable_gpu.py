"""W4A16 GEMMs on Humming's kernels alone, which it tunes for each card from Ampere on."""

from functools import cache
from typing import NamedTuple

import torch

from nibbleflow.kernels.gemm.expert_blocks_gpu import expert_blocks
from nibbleflow.kernels.gemm.humming_gpu import compile_humming_kernels, invariant_tuning, launch_humming
from nibbleflow.kernels.gemm.nvfp4_layout import Nvfp4Shape, Nvfp4Tensors
from nibbleflow.kernels.routing import Routing

# The numbers of rows, or of pairs, for which a kernel is tuned. Others take the next larger one's.
DENSE_ROWS = (16, 64, 256, 1024, 8192)
EXPERT_PAIRS = (64, 1024, 4096, 16_384, 65_536)


class TunedKernel(NamedTuple):
    """A compiled GEMM, with the rows that it was tuned for and the rows of its tile."""

    max_rows: int
    block_m: int
    handle: torch.Tensor


@cache
def compile_portable_gemms(shape: Nvfp4Shape) -> list[TunedKernel]:
    """Compile a matrix's kernels, in the order of their sizes."""
    sizes = EXPERT_PAIRS if shape.experts else DENSE_ROWS
    tunings = [invariant_tuning(shape, size) for size in sizes]
    handles = compile_humming_kernels(shape, tunings, is_invariant=True)
    return [
        TunedKernel(size, tuning["block_shape"][0], handle)
        for size, tuning, handle in zip(sizes, tunings, handles, strict=True)
    ]


class PortableNvfp4Linear:
    """A `Linear` with NVFP4 weights and bf16 inputs, which gives a row the same bits in any batch."""

    def __init__(
        self, shape: Nvfp4Shape, tensors: Nvfp4Tensors, kernels: list[TunedKernel] | None = None
    ) -> None:
        self.shape = shape
        self.tensors = tensors
        self.relative_scales = tensors.relative_scales if tensors.relative_scales.shape[1] > 1 else None
        self._kernels = kernels or compile_portable_gemms(shape)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        out = inputs.new_empty(len(inputs), self.shape.rows)
        return launch_humming(self._kernel_for(len(inputs)).handle, self.shape, self.tensors, inputs, out)

    def forward_experts(self, inputs: torch.Tensor, routing: Routing) -> torch.Tensor:
        assert routing.groups is not None
        num_pairs = routing.experts.numel()
        kernel = self._kernel_for(num_pairs)
        blocks = expert_blocks(routing.groups, num_pairs, kernel.block_m)
        out = inputs.new_empty(num_pairs, self.shape.rows)
        pairs_per_input = num_pairs // len(inputs)
        return launch_humming(
            kernel.handle, self.shape, self.tensors, inputs, out, top_k=pairs_per_input, **blocks._asdict()
        )

    def forward_experts_silu(self, inputs: torch.Tensor, routing: Routing) -> None:
        return None

    def _kernel_for(self, num_rows: int) -> TunedKernel:
        return next((kernel for kernel in self._kernels if num_rows <= kernel.max_rows), self._kernels[-1])
