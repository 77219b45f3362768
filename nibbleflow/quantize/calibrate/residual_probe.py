"""Finds out what a GEMM's output is added to, with no knowledge of the layer's code.

GPTQ's refit asks a matrix to make up for the error of the residual that it joins. That is sound only where
nothing but a constant factor or an RMSNorm lies between the two. So the GEMM returns a probe in the place of
its output, and the first real use of the probe tells whether that is so.
"""

from collections.abc import Callable
from typing import Any, Self

import torch

ADDITIONS = {"add", "add_", "__add__", "__radd__", "__iadd__"}
MULTIPLICATIONS = {"mul", "mul_", "__mul__", "__rmul__", "__imul__"}
KEEP_VALUES = {"view", "view_as", "reshape", "contiguous", "to", "type_as", "float", "dropout"}
READ_METADATA = {"__get__", "size", "dim"}


class StopLayer(Exception):
    """The layer has run as far as is needed."""

    def __init__(self, residual: torch.Tensor | None = None) -> None:
        self.residual = residual  # in the units of the GEMM's output


class ResidualProbe(torch.Tensor):
    """A stand-in for a GEMM's output, which holds no values and ends the layer's run when it is used."""

    gain = 1.0  # by which the output has been multiplied so far

    @classmethod
    def for_output(cls, inputs: torch.Tensor, width: int) -> Self:
        """Make a probe in the shape that a GEMM of `width` outputs would return."""
        return inputs.new_empty(*inputs.shape[:-1], width).as_subclass(cls)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = function.__name__
        probe = next((argument for argument in args if isinstance(argument, cls)), None)
        other: Any = next((argument for argument in args if argument is not probe), None)
        if probe is None:
            raise StopLayer
        if name in READ_METADATA or (name in KEEP_VALUES and probe is args[0]):
            result = super().__torch_function__(function, types, args, kwargs)
            if isinstance(result, cls):
                result.gain = probe.gain
            return result
        if name in MULTIPLICATIONS and isinstance(other, int | float) and other:
            probe.gain *= other
            return probe
        if name in ADDITIONS and type(other) is torch.Tensor and other.shape == probe.shape and not kwargs:
            raise StopLayer(other / probe.gain)
        raise StopLayer


def before_post_norm(change: torch.Tensor, outputs: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    """Return the change of a GEMM's `outputs` [tokens, rows] that makes some of `change` behind an RMSNorm.

    The inverse of the norm's gain is damped, since a channel with a gain near zero would need a huge change.
    """
    rms = outputs.square().mean(dim=1, keepdim=True).sqrt()
    damped = gain.square() + gain.square().mean()
    return change * rms * gain / damped.where(damped > 0, 1)
