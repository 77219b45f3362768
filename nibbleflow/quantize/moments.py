"""What calibration learns about one matrix's inputs."""

from collections.abc import Iterable
from typing import NamedTuple

import torch


class Sample(NamedTuple):
    """Some tokens. The first stream is the 16-bit model's, and the last has passed the quantized layers."""

    inputs: torch.Tensor  # [streams, tokens, columns]
    importance: torch.Tensor  # [tokens]
    drift: torch.Tensor | None = None  # [tokens, rows]: what the residual that the output joins has lost


class Moments(NamedTuple):
    largest: torch.Tensor
    squares: torch.Tensor  # [columns]
    hessian: torch.Tensor | None  # [columns, columns]
    pull: torch.Tensor | None  # [columns, rows]: the inputs times what the unchanged weights would miss


def measure(samples: Iterable[Sample], weight: torch.Tensor, full: bool) -> Moments:
    rows, columns = weight.shape
    largest = weight.new_zeros(())
    squares = weight.new_zeros(columns)
    hessian, cross, pull = (weight.new_zeros(columns * full, width) for width in (columns, columns, rows))
    for inputs, importance, drift in samples:
        largest = largest.maximum(inputs[0].abs().amax())
        weighted = inputs[-1] * importance[:, None]
        squares += (weighted * inputs[-1]).sum(dim=0)
        if full:
            hessian.addmm_(weighted.T, inputs[-1])
            cross.addmm_(weighted.T, inputs[0] - inputs[-1])
        if full and drift is not None:
            pull.addmm_(weighted.T, drift)
    return Moments(largest, squares, *((hessian, pull.addmm_(cross, weight.T)) if full else (None, None)))
