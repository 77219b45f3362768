"""What the layers are built from, and what each of their parts hands to the next norm."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from nibbleflow.engine.parallel.group import TensorParallelGroup
from nibbleflow.engine.weights.layout import input_scale_name
from nibbleflow.formats.quantization import FP8, NVFP4
from nibbleflow.kernels.fp4.input_rounding import InputRounding, W4A4Linear, round_inputs_to_fp8
from nibbleflow.kernels.gemm.linear import Linear
from nibbleflow.kernels.suite import Kernels
from nibbleflow.models.architecture import Architecture, Mixer


class Update(NamedTuple):
    """A part's output, which the next norm adds to the residual stream as it reads."""

    values: torch.Tensor  # [num_tokens, hidden_size], or with `topk_weights` a row for each token and expert
    topk_weights: torch.Tensor | None = None
    shared: torch.Tensor | None = None  # a shared expert's output, [num_tokens, hidden_size]


class ModelResources(NamedTuple):
    """One rank's weights, kernels and process group."""

    model: Architecture
    tensors: Mapping[str, torch.Tensor]  # views of the weight arena, by parameter name
    make_linear: Callable[[str], Linear]  # builds the backend's linear layer for a parameter name
    cos_sin_caches: Mapping[Mixer, torch.Tensor]
    kernels: Kernels
    tp_group: TensorParallelGroup

    def linear(self, name: str) -> Linear:
        """Build a linear layer, which rounds its inputs where that is emulated."""
        linear = self.make_linear(name)
        rounding = self.input_rounding(name)
        return W4A4Linear(linear, rounding) if rounding else linear

    def input_rounding(self, name: str) -> InputRounding | None:
        """Return the rounding of a matrix's inputs. The arena has their scales only if it is emulated."""
        for kind, round_inputs in ((NVFP4, self.kernels.round_inputs), (FP8, round_inputs_to_fp8)):
            if (input_scales := self.tensors.get(input_scale_name(name, kind))) is not None:
                return InputRounding(input_scales, round_inputs)
        return None


def add_bias(output: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Add a bias in place, if there is one."""
    return output if bias is None else output.add_(bias)


def split_fused(output: torch.Tensor, first_width: int, linear: Linear) -> tuple[torch.Tensor, torch.Tensor]:
    """Split a GEMM's output in two. If those are separate projections, apply the scales that it left."""
    first = output[:, :first_width]
    second = output[:, first_width:]
    if (scales := linear.relative_scales) is None:
        return first, second
    return first * scales[0, 0], second * scales[0, 1]
