"""Collects the calibration statistics of one GEMM's inputs."""

from typing import NamedTuple

import torch


class InputChunk(NamedTuple):
    """A GEMM's inputs for some of the calibration tokens.

    Path 0 is the 16-bit model's. If there is a second path, it has passed through the quantized layers.
    """

    inputs: torch.Tensor  # [paths, tokens, columns]
    importance: torch.Tensor  # [tokens]: how much each token's error counts
    residual_error: torch.Tensor | None = None  # [tokens, rows]: of the residual that the output is added to


class InputStatistics:
    """What a recipe needs to know about the inputs of `weight` [rows, columns], weighted by importance."""

    def __init__(self, weight: torch.Tensor, with_hessian: bool) -> None:
        rows, columns = weight.shape
        self.input_amax = weight.new_zeros(())  # on the 16-bit path
        self.hessian_diagonal = weight.new_zeros(columns)
        self.num_tokens = 0
        self._weight = weight
        self._with_hessian = with_hessian
        if with_hessian:
            self.hessian = weight.new_zeros(columns, columns)
            self._input_error_correlation = weight.new_zeros(columns, columns)
            self._residual_error_correlation = weight.new_zeros(columns, rows)

    def add(self, chunk: InputChunk) -> None:
        """Take in more tokens."""
        inputs, importance, residual_error = chunk
        self.input_amax = self.input_amax.maximum(torch.linalg.vector_norm(inputs[0], torch.inf))
        self.num_tokens += len(importance)
        weighted = inputs[-1] * importance[:, None]
        self.hessian_diagonal += (weighted * inputs[-1]).sum(dim=0)
        if self._with_hessian:
            self.hessian.addmm_(weighted.T, inputs[-1])
            self._input_error_correlation.addmm_(weighted.T, inputs[0] - inputs[-1])
            if residual_error is not None:
                self._residual_error_correlation.addmm_(weighted.T, residual_error)

    def error_correlation(self) -> torch.Tensor:
        """Return [columns, rows]: the inputs times what the unchanged weight's outputs would lack."""
        return self._residual_error_correlation.addmm(self._input_error_correlation, self._weight.T)
