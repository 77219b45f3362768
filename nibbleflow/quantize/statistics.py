"""Collects the calibration statistics of one linear layer's inputs."""

from collections.abc import Iterable
from typing import NamedTuple

import torch


class InputChunk(NamedTuple):
    """A linear layer's inputs for some of the calibration tokens.

    Path 0 is the 16-bit model's. If there is a second path, it has passed through the quantized layers.
    """

    inputs: torch.Tensor  # [paths, tokens, columns]
    importance: torch.Tensor  # [tokens]: how much each token's error counts
    residual_error: torch.Tensor | None = None  # [tokens, rows]: of the residual that the output is added to


class CalibrationStatistics(NamedTuple):
    """What a recipe needs to know about a linear layer's inputs. Only GPTQ collects the last two."""

    input_amax: torch.Tensor  # a scalar, on the 16-bit path
    hessian_diagonal: torch.Tensor  # [columns]
    hessian: torch.Tensor | None  # [columns, columns]
    error_correlation: torch.Tensor | None  # [columns, rows]: inputs times the unchanged weight's error


def collect_statistics(
    chunks: Iterable[InputChunk], weight: torch.Tensor, with_hessian: bool
) -> CalibrationStatistics:
    """Accumulate the statistics of the inputs to `weight` [rows, columns], weighted by token importance."""
    rows, columns = weight.shape
    input_amax = weight.new_zeros(())
    hessian_diagonal = weight.new_zeros(columns)
    if with_hessian:
        hessian = weight.new_zeros(columns, columns)
        input_error_correlation = weight.new_zeros(columns, columns)
        error_correlation = weight.new_zeros(columns, rows)
    for inputs, importance, residual_error in chunks:
        input_amax = input_amax.maximum(inputs[0].abs().amax())
        weighted = inputs[-1] * importance[:, None]
        hessian_diagonal += (weighted * inputs[-1]).sum(dim=0)
        if with_hessian:
            hessian.addmm_(weighted.T, inputs[-1])
            input_error_correlation.addmm_(weighted.T, inputs[0] - inputs[-1])
            if residual_error is not None:
                error_correlation.addmm_(weighted.T, residual_error)
    if not with_hessian:
        return CalibrationStatistics(input_amax, hessian_diagonal, None, None)
    error_correlation.addmm_(input_error_correlation, weight.T)
    return CalibrationStatistics(input_amax, hessian_diagonal, hessian, error_correlation)
