"""Quantizes one decoder layer's weights as the forward pass reaches them, and writes them out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from nibbleflow.checkpoint.tensors import as_bytes
from nibbleflow.errors import NibbleflowError
from nibbleflow.formats.quantization import TENSOR_NAMES
from nibbleflow.models.parameters import Parameter
from nibbleflow.quantize.layer_forward import InputLoader
from nibbleflow.quantize.options import Recipe
from nibbleflow.quantize.recipes.solve import Solution, global_scale_for, solve
from nibbleflow.quantize.report import QuantizationReport, TensorError
from nibbleflow.quantize.statistics import collect_statistics

WriteTensors = Callable[[Mapping[str, NDArray[Any]]], None]
# Larger activations than calibration saw are clipped, and a chat template's tokens bring some. Block scales
# are floating-point, so room above costs the small ones next to nothing.
INPUT_HEADROOM = 4


class LayerQuantizer:
    """Applies a recipe to one decoder layer, and adds each module's errors to the report.

    `targets` are the layer's parameters to quantize, by their names within it.
    """

    def __init__(
        self,
        recipe: Recipe,
        targets: dict[str, Parameter],
        write_tensors: WriteTensors,
        report: QuantizationReport,
    ) -> None:
        self._recipe = recipe
        self._targets = targets
        self._write_tensors = write_tensors
        self._report = report
        self._tensor_names = TENSOR_NAMES[recipe.format]
        self._input_amax: dict[str, list[torch.Tensor]] = {name: [] for name in targets}

    def quantize_weights(
        self,
        name: str,
        first_expert: int,
        weights: torch.Tensor,
        input_loaders: Sequence[InputLoader],
        token_counts: Sequence[int],
    ) -> torch.Tensor:
        """Quantize and write `weights` [experts, rows, columns], and return them dequantized.

        A parameter that is not a target is returned unchanged.
        """
        if name not in self._targets:
            return weights
        parameter = self._targets[name]
        with_hessian = self._recipe.name == "gptq"
        statistics = [
            collect_statistics(load_inputs(), weight, with_hessian)
            for load_inputs, weight in zip(input_loaders, weights, strict=True)
        ]
        if not torch.stack([entry.hessian_diagonal for entry in statistics]).isfinite().all():
            module = parameter.parts[0][0].format("*")
            raise NibbleflowError(f"On the calibration text, the inputs of {module} are not finite.")
        self._input_amax[name] += [entry.input_amax for entry in statistics]
        solution = solve(self._recipe.name, weights, statistics)
        self._write_weights(parameter, first_expert, solution)
        self._record_errors(parameter, first_expert, solution, token_counts)
        return solution.dequantized

    def write_input_scales(self) -> None:
        """Write the activation scales. Engines take one for a fused weight and all of a layer's experts."""
        if self._recipe.weight_only:
            return
        headroom = 1 if self._recipe.name == "max" else INPUT_HEADROOM  # max is ModelOpt's recipe
        suffix = self._tensor_names.input_scale
        for name, parameter in self._targets.items():
            input_amax = torch.stack(self._input_amax[name]).amax()
            scale = as_bytes(self._as_stored(global_scale_for(input_amax * headroom)).cpu())
            self._write_tensors({f"{module}.{suffix}": scale for module, _ in parameter.modules()})

    def _as_stored(self, scale: torch.Tensor) -> torch.Tensor:
        """Convert a per-tensor scale to what the format stores, which may be its reciprocal."""
        return scale.reciprocal() if self._tensor_names.reciprocal else scale

    def _write_weights(self, parameter: Parameter, first_expert: int, solution: Solution) -> None:
        """Split the packed weights into the checkpoint's modules, and write them."""
        names = self._tensor_names
        codes = _host_bytes(solution.packed.codes)
        block_scales = _host_bytes(solution.packed.block_scales)
        global_scales = _host_bytes(self._as_stored(solution.packed.global_scale)[:, None])
        tensors = {}
        for part, rows in parameter.part_rows():
            for index in range(len(codes)):
                module = part.format(first_expert + index)
                tensors[f"{module}.{names.codes}"] = codes[index, rows]
                tensors[f"{module}.{names.block_scales}"] = block_scales[index, rows]
                tensors[f"{module}.{names.global_scale}"] = global_scales[index]
        self._write_tensors(tensors)

    def _record_errors(
        self, parameter: Parameter, first_expert: int, solution: Solution, token_counts: Sequence[int]
    ) -> None:
        """Add each module's relative weight error and output error to the report."""
        for part, rows in parameter.part_rows():
            sums = solution.squared_norms[:, :, rows].sum(dim=2)
            squared_errors = sums[0::2].clamp(min=0)
            squared_references = sums[1::2].clamp(min=1e-30)
            relative_errors = (squared_errors / squared_references).sqrt().T.tolist()
            for index, (weight_error, output_error) in enumerate(relative_errors):
                self._report.tensors.append(
                    TensorError(
                        module=part.format(first_expert + index),
                        weight_error=round(weight_error, 5),
                        output_error=round(output_error, 5),
                        tokens=token_counts[index],
                    )
                )


def _host_bytes(tensor: torch.Tensor) -> NDArray[Any]:
    """Copy a tensor to contiguous host memory, and view it as bytes."""
    return as_bytes(torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda).copy_(tensor))
