"""Lets a trainer compute with the weights that the engine serves, and still get gradients for its own."""

from contextlib import nullcontext
from typing import Any, overload

import torch

from nibbleflow.errors import UsageError
from nibbleflow.formats.nvfp4 import dequantize
from nibbleflow.formats.quantization import BLOCK
from nibbleflow.kernels.fp4.rounding import amax_of, round_fused

WEIGHT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@overload
def fake_quantize(tensor: torch.Tensor, /) -> torch.Tensor: ...


@overload
def fake_quantize(
    tensor: torch.Tensor, second: torch.Tensor, /, *others: torch.Tensor
) -> tuple[torch.Tensor, ...]: ...


def fake_quantize(tensor: torch.Tensor, /, *others: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
    """Return what the engine makes of a weight, in its dtype, with a straight-through gradient.

    A weight is [outputs, inputs], or [experts, outputs, inputs]. Give the matrices that the engine fuses
    in one call, because they share a scale: `q, k, v = fake_quantize(q, k, v)`, and gate and up likewise.
    A matrix that holds NaN or infinity comes back as NaN.
    """
    weights = (tensor, *others)
    _check_weights(weights)
    rounded = _StraightThrough.apply(*weights)
    return rounded if others else rounded[0]


class _StraightThrough(torch.autograd.Function):
    """Rounding whose gradient is the identity. Adding a detached difference would not be exact in bf16."""

    @staticmethod
    def forward(context: Any, *weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.set_materialize_grads(False)
        parts = [weight.reshape(-1, *weight.shape[-2:]).contiguous() for weight in weights]
        amaxes = [amax_of(part) for part in parts]
        is_finite = torch.stack(amaxes).isfinite().all(dim=0)
        with torch.cuda.device(parts[0].device) if parts[0].is_cuda else nullcontext():
            packed_parts = round_fused(parts, amaxes)
        rounded = []
        for weight, packed in zip(weights, packed_parts, strict=True):
            # Codes are always numbers, and would hide from the trainer that its weights have diverged.
            values = dequantize(packed._replace(global_scale=packed.global_scale.where(is_finite, torch.nan)))
            rounded.append(values.view(weight.shape).to(weight.dtype))
        return tuple(rounded)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return gradients


def _check_weights(weights: tuple[torch.Tensor, ...]) -> None:
    """Raise UsageError unless these could be the parts of one NVFP4 matrix, or of one for each expert."""
    first = weights[0]
    for weight in weights:
        if not isinstance(weight, torch.Tensor):
            raise UsageError(
                f"fake_quantize takes tensors as separate arguments, not a {type(weight).__name__}."
            )
        shape = list(weight.shape)
        if weight.dtype not in WEIGHT_DTYPES:
            raise UsageError(f"fake_quantize takes bfloat16, float16 or float32, not {weight.dtype}.")
        if weight.ndim not in (2, 3) or not weight.numel():
            raise UsageError(f"fake_quantize takes a matrix or a stack of experts, not the shape {shape}.")
        if shape[-1] % BLOCK:
            raise UsageError(
                f"A matrix of the shape {shape} stays in 16 bits: its width is not a multiple of {BLOCK}."
            )
        if (weight.shape[:-2], shape[-1], weight.device) != (first.shape[:-2], first.shape[-1], first.device):
            raise UsageError(
                f"Fused matrices differ only in their numbers of rows, but these are {list(first.shape)} "
                f"on {first.device} and {shape} on {weight.device}."
            )
