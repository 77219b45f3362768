"""The interface of linear layers, and its implementations in torch for unquantized weights."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Protocol

import torch

from nibbleflow.kernels.routing import Routing

MIN_ONEDNN_WEIGHTS = 1 << 18  # for fewer, preparing a GEMM of a new shape costs more than it saves
TILE_TOKENS = 32


class Linear(Protocol):
    """A linear layer without bias: one weight matrix, or one for each expert.

    Fused projections may have different global scales. The GEMM then leaves each projection's output to be
    multiplied by its entry in `relative_scales`, which the next kernel does as it reads.
    """

    @property
    def relative_scales(self) -> torch.Tensor | None: ...

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return inputs @ weight.T for `inputs` [tokens, in_features]."""

    def forward_experts(self, inputs: torch.Tensor, routing: Routing) -> torch.Tensor:
        """Return [tokens * top_k, out_features]. `inputs` has a row for each token, or for each pair."""

    def forward_experts_silu(self, inputs: torch.Tensor, routing: Routing) -> torch.Tensor | None:
        """Run `forward_experts` and `act_and_mul` as one kernel, or return None if none fits this case."""


def deterministic_linear(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Return inputs @ weight.T, with bits that do not depend on the batch.

    BLAS orders its sums by the shape, so it always gets the same one, with the tokens in vector lanes.
    """
    padded = torch.nn.functional.pad(inputs, (0, 0, 0, -len(inputs) % TILE_TOKENS))
    tiles = [(weight @ tile.T.contiguous()).T for tile in padded.split(TILE_TOKENS)]
    return torch.cat(tiles)[: len(inputs)].contiguous()


class TorchLinear:
    """A `Linear` in torch. `weight` is [out_features, in_features], or one such matrix for each expert."""

    relative_scales = None
    _expert_gemm: Callable[..., torch.Tensor] = staticmethod(torch.nn.functional.linear)

    def __init__(self, weight: torch.Tensor) -> None:
        self.weight = weight

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return linear(inputs, self.weight)

    def forward_experts(self, inputs: torch.Tensor, routing: Routing) -> torch.Tensor:
        experts = routing.experts.flatten()
        out = inputs.new_empty(len(experts), self.weight.shape[1])
        pairs_by_expert = experts.argsort(stable=True).split(experts.bincount().tolist())
        for weight, pairs in zip(self.weight, pairs_by_expert, strict=False):
            if len(pairs):
                pairs_per_input = len(out) // len(inputs)
                out[pairs] = self._expert_gemm(inputs[pairs // pairs_per_input], weight)
        return out

    def forward_experts_silu(self, inputs: torch.Tensor, routing: Routing) -> None:
        return None


class DeterministicLinear(TorchLinear):
    """A `TorchLinear` that gives a row the same bits in any batch."""

    _expert_gemm = staticmethod(deterministic_linear)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return deterministic_linear(inputs, self.weight)


def linear(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Return inputs @ weight.T. On AMD CPUs it uses oneDNN, since the default, MKL, takes twice as long."""
    if weight.is_cpu and weight.numel() >= MIN_ONEDNN_WEIGHTS and _has_onednn_on_amd():
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")
    return torch.nn.functional.linear(inputs, weight)


@cache
def _has_onednn_on_amd() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    return (
        hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and cpuinfo.exists()
        and "AuthenticAMD" in cpuinfo.read_text()
    )


def compute_logits(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Return inputs @ weight.T in float32.

    Rounded to bf16, logits would tie and log-probabilities would be off by 0.06.
    """
    if inputs.dtype == torch.float32:
        return linear(inputs, weight)
    return torch.mm(inputs, weight.T, out_dtype=torch.float32)
