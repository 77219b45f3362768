"""Products with weights that are held unquantized."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Protocol

import torch

from nibbleflow.kernels.routing import Routing

ONEDNN_WEIGHTS = 1 << 18  # for fewer, preparing a product of a new shape costs more than it saves
TILE_TOKENS = 32


class Linear(Protocol):
    """A weight matrix, or one for each expert.

    Fused parts may have different global scales. A product then leaves each part to be multiplied by
    its entry in `relative_scales`, which the next kernel does as it reads.
    """

    @property
    def relative_scales(self) -> torch.Tensor | None: ...

    def forward(self, inputs: torch.Tensor) -> torch.Tensor: ...

    def forward_experts(self, inputs: torch.Tensor, routing: Routing) -> torch.Tensor:
        """Gives a row for each pair of token and expert, from a row for each token or each pair."""

    def forward_experts_silu(self, inputs: torch.Tensor, routing: Routing) -> torch.Tensor | None:
        """`forward_experts` and then `silu_and_mul`, or None if no one kernel does both for this case."""


def linear_in_tiles(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """BLAS orders its sums by the shape, so it always gets the same one, with the tokens in vector lanes."""
    padded = torch.nn.functional.pad(inputs, (0, 0, 0, -len(inputs) % TILE_TOKENS))
    tiles = [(weight @ tile.T.contiguous()).T for tile in padded.split(TILE_TOKENS)]
    return torch.cat(tiles)[: len(inputs)].contiguous()


class TorchLinear:
    relative_scales = None
    _expert_product: Callable[..., torch.Tensor] = staticmethod(torch.nn.functional.linear)

    def __init__(self, weight: torch.Tensor) -> None:
        self.weight = weight

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return linear(inputs, self.weight)

    def forward_experts(self, inputs: torch.Tensor, routing: Routing) -> torch.Tensor:
        experts = routing.experts.flatten()
        out = inputs.new_empty(len(experts), self.weight.shape[1])
        sorted_pairs = experts.argsort(stable=True).split(experts.bincount().tolist())
        for weight, pairs in zip(self.weight, sorted_pairs, strict=False):
            if len(pairs):
                out[pairs] = self._expert_product(inputs[pairs // (len(out) // len(inputs))], weight)
        return out

    def forward_experts_silu(self, inputs: torch.Tensor, routing: Routing) -> None:
        return None


class DeterministicLinear(TorchLinear):
    _expert_product = staticmethod(linear_in_tiles)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return linear_in_tiles(inputs, self.weight)


def linear(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """On AMD's processors, torch's default (MKL) takes twice as long as its oneDNN."""
    if weight.is_cpu and weight.numel() >= ONEDNN_WEIGHTS and _has_onednn_on_amd():
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")
    return torch.nn.functional.linear(inputs, weight)


@cache
def _has_onednn_on_amd() -> bool:
    info = Path("/proc/cpuinfo")
    return (
        hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and info.exists()
        and "AuthenticAMD" in info.read_text()
    )


def compute_logits(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """A product kept in float32. Rounded to bf16, logits would tie and log-probabilities be off by 0.06."""
    if inputs.dtype == torch.float32:
        return linear(inputs, weight)
    return torch.mm(inputs, weight.T, out_dtype=torch.float32)
