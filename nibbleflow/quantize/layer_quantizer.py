"""Quantizes one decoder layer's weights as calibration reaches them, and writes them out."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from nibbleflow.checkpoint.tensors import as_bytes
from nibbleflow.errors import NibbleflowError
from nibbleflow.formats.fp8 import PackedFp8
from nibbleflow.formats.nvfp4 import PackedNvfp4
from nibbleflow.formats.quantization import FP8, INPUT_SCALE, NVFP4, TENSOR_NAMES
from nibbleflow.kernels.fp4.packing import E2M1_MAX, MAX_SCALE
from nibbleflow.kernels.fp4.rounding import global_scale_for
from nibbleflow.quantize.background import BackgroundWriter
from nibbleflow.quantize.options import Recipe
from nibbleflow.quantize.recipes.solve import Solution, fp8_scale_for, solve
from nibbleflow.quantize.report import QuantizationReport, TensorError
from nibbleflow.quantize.selection import Target
from nibbleflow.quantize.statistics import InputStatistics

# Larger activations than calibration saw are clipped, and a chat template's tokens bring some. Block scales
# are floating-point, so room above costs the small ones next to nothing.
INPUT_HEADROOM = 4


class LayerQuantizer:
    """Applies a recipe to one decoder layer's targets, and adds each module's errors to the report."""

    def __init__(self, recipe: Recipe, writer: BackgroundWriter, report: QuantizationReport) -> None:
        self.recipe = recipe
        self.is_sequential = recipe.is_sequential
        self._writer = writer
        self._report = report
        self._tensor_names = TENSOR_NAMES[recipe.format]
        self._input_amax: dict[Target, list[torch.Tensor]] = defaultdict(list)
        self._reached: set[Target] = set()

    def quantize(
        self,
        target: Target,
        weights: torch.Tensor,
        statistics: Sequence[InputStatistics],
        token_counts: Sequence[int],
        first_expert: int = 0,
        shared_amax: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Quantize and write `weights` [experts or 1, rows, columns], and return them dequantized.

        With `shared_amax`, all experts get the global scale that follows from it.
        """
        if not torch.stack([entry.hessian_diagonal for entry in statistics]).isfinite().all():
            raise NibbleflowError(f"On the calibration text, the inputs of {target.label} are not finite.")
        self._input_amax[target] += [entry.input_amax for entry in statistics]
        if any(token_counts):
            self._reached.add(target)
        solution = solve(self.recipe.name, weights, statistics, shared_amax, target.kind)
        if isinstance(solution.packed, PackedFp8):
            self._write_fp8(target, first_expert, solution.packed)
        elif target.stack_name:
            self._write_stack(target.stack_name, first_expert, solution.packed)
        else:
            self._write_modules(target, first_expert, solution.packed)
        self._record_errors(target, first_expert, solution, token_counts)
        return solution.dequantized

    def write_input_scales(self) -> None:
        """Write the activation scales. Engines take one for a fused weight and all of a layer's experts."""
        headroom = 1 if self.recipe.name == "max" else INPUT_HEADROOM  # max is ModelOpt's recipe
        suffix = self._tensor_names.input_scale
        for target, amaxes in self._input_amax.items():
            if self.recipe.weight_only and target.kind == NVFP4:  # engines cannot run FP8 without them
                continue
            input_amax = torch.stack(amaxes).amax() * headroom
            if target not in self._reached:  # a scale of 1 takes any ordinary activation
                input_amax = torch.full_like(input_amax, E2M1_MAX * MAX_SCALE)
            if target.kind == FP8:
                names = [f"{module}.{INPUT_SCALE}" for module in target.modules]
                self._writer.write(dict.fromkeys(names, as_bytes(fp8_scale_for(input_amax).cpu())))
                continue
            scale = as_bytes(self._as_stored(global_scale_for(input_amax)).cpu())
            names = [f"{module}.{suffix}" for module in target.modules]
            if target.stack_name:
                names = [f"{target.stack_name}_{suffix}"]
            self._writer.write(dict.fromkeys(names, scale))

    def _as_stored(self, scale: torch.Tensor) -> torch.Tensor:
        """Convert a per-tensor scale to what the format stores, which may be its reciprocal."""
        return scale.reciprocal() if self._tensor_names.reciprocal else scale

    def _write_modules(self, target: Target, first_expert: int, packed: PackedNvfp4) -> None:
        """Split the packed weights into the checkpoint's modules, and write them."""
        names = self._tensor_names
        codes = _host_bytes(packed.codes)
        block_scales = _host_bytes(packed.block_scales)
        global_scales = _host_bytes(self._as_stored(packed.global_scale)[:, None])
        tensors = {}
        for part, rows in target.layout.part_rows():
            for index in range(len(codes)):
                module = part.format(first_expert + index)
                tensors[f"{module}.{names.codes}"] = codes[index, rows]
                tensors[f"{module}.{names.block_scales}"] = block_scales[index, rows]
                tensors[f"{module}.{names.global_scale}"] = global_scales[index]
        self._writer.write(tensors)

    def _write_fp8(self, target: Target, first_expert: int, packed: PackedFp8) -> None:
        """Write FP8 modules, each with one scale. Fused ones share it, or engines would round them again."""
        codes = _host_bytes(packed.codes)
        scales = _host_bytes(packed.row_scales[:, :1])
        tensors = {}
        for part, rows in target.layout.part_rows():
            for index in range(len(codes)):
                module = part.format(first_expert + index)
                tensors[f"{module}.weight"] = codes[index, rows]
                tensors[f"{module}.weight_scale"] = scales[index]
        self._writer.write(tensors)

    def _write_stack(self, name: str, first_expert: int, packed: PackedNvfp4) -> None:
        """Write some experts into their stack, which is [experts, inputs, outputs]."""
        names = self._tensor_names
        for tensor_name, values in (
            (name, packed.codes),
            (f"{name}_{names.block_scales}", packed.block_scales),
        ):
            transposed = _host_bytes(values.mT)
            self._writer.write({tensor_name: transposed}, first_expert * transposed[0].nbytes)
        if first_expert == 0:
            self._writer.write({f"{name}_{names.global_scale}": _host_bytes(packed.global_scale[:1])})

    def _record_errors(
        self, target: Target, first_expert: int, solution: Solution, token_counts: Sequence[int]
    ) -> None:
        """Add each module's relative weight error and output error to the report."""
        for part, rows in target.layout.part_rows():
            sums = solution.squared_norms[:, :, rows].sum(dim=2)
            squared_errors = sums[0::2].clamp(min=0)
            squared_references = sums[1::2].clamp(min=1e-30)
            relative_errors = (squared_errors / squared_references).sqrt().T.tolist()
            for index, (weight_error, output_error) in enumerate(relative_errors):
                self._report.tensors.append(
                    TensorError(
                        module=part.format(first_expert + index),
                        layer=target.layer,
                        block=target.block,
                        weight_error=round(weight_error, 5),
                        output_error=round(output_error, 5) if token_counts[index] else None,
                        tokens=token_counts[index],
                    )
                )


def _host_bytes(tensor: torch.Tensor) -> NDArray[Any]:
    """Copy a tensor to contiguous host memory, and view it as bytes."""
    return as_bytes(torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda).copy_(tensor))
