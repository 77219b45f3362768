"""Solves one layer's matrices as they are reached, and writes them and their errors down."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from nibbleflow.checkpoint.tensors import as_bytes
from nibbleflow.errors import NibbleflowError
from nibbleflow.formats.quantization import TENSOR_NAMES
from nibbleflow.models.parameters import Parameter
from nibbleflow.quantize.layer import Samples
from nibbleflow.quantize.moments import measure
from nibbleflow.quantize.options import Recipe
from nibbleflow.quantize.recipes.solve import Solution, scale_for, solve
from nibbleflow.quantize.report import QuantizationReport, TensorError

Store = Callable[[Mapping[str, NDArray[Any]]], None]
# Larger activations than calibration saw are clipped, and a chat template's tokens bring some. Block scales
# are floating-point, so room above costs the small ones next to nothing.
INPUT_HEADROOM = 4


class LayerSink:
    def __init__(
        self, recipe: Recipe, chosen: dict[str, Parameter], store: Store, report: QuantizationReport
    ) -> None:
        """`chosen` are the layer's parameters to quantize, by their names within it."""
        self._recipe = recipe
        self._chosen = chosen
        self._store = store
        self._report = report
        self._tensor_names = TENSOR_NAMES[recipe.format]
        self._largest: dict[str, list[torch.Tensor]] = {name: [] for name in chosen}

    def fit(
        self, name: str, first: int, weights: torch.Tensor, samples: Sequence[Samples], tokens: Sequence[int]
    ) -> torch.Tensor:
        if name not in self._chosen:
            return weights
        full = self._recipe.name == "gptq"
        moments = [measure(some(), weight, full) for some, weight in zip(samples, weights, strict=True)]
        if not torch.stack([entry.squares for entry in moments]).isfinite().all():
            module = self._chosen[name].parts[0][0].format("*")
            raise NibbleflowError(f"On the calibration text, the inputs of {module} are not finite.")
        self._largest[name] += [entry.largest for entry in moments]
        solution = solve(self._recipe.name, weights, moments)
        self._write(self._chosen[name], first, solution, tokens)
        return solution.restored

    def finish(self) -> None:
        """Engines take one activation scale for a fused matrix, and for all of a layer's experts."""
        for name, parameter in () if self._recipe.weight_only else self._chosen.items():
            headroom = 1 if self._recipe.name == "max" else INPUT_HEADROOM  # max is ModelOpt's recipe
            scale = as_bytes(
                self._stored(scale_for(torch.stack(self._largest[name]).amax() * headroom)).cpu()
            )
            self._store(
                {f"{module}.{self._tensor_names.input_scale}": scale for module, _ in parameter.modules()}
            )

    def _stored(self, scale: torch.Tensor) -> torch.Tensor:
        return scale.reciprocal() if self._tensor_names.reciprocal else scale

    def _write(self, parameter: Parameter, first: int, solution: Solution, tokens: Sequence[int]) -> None:
        codes, scales, global_scale = solution.packed
        arrays = [
            as_bytes(_on_host(tensor)) for tensor in (codes, scales, self._stored(global_scale)[:, None])
        ]
        contents = {}
        for part, rows in parameter.part_rows():
            sums = solution.errors[:, :, rows].sum(dim=2)
            errors = (sums[0::2].clamp(min=0) / sums[1::2].clamp(min=1e-30)).sqrt().T.tolist()
            for place, (weight_error, output_error) in enumerate(errors):
                module = part.format(first + place)
                for suffix, array, some in zip(
                    self._tensor_names.weight_suffixes, arrays, (rows, rows, slice(None)), strict=True
                ):
                    contents[f"{module}.{suffix}"] = array[place, some]
                self._report.tensors.append(
                    TensorError(
                        module=module,
                        weight_error=round(weight_error, 5),
                        output_error=round(output_error, 5),
                        tokens=tokens[place],
                    )
                )
        self._store(contents)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda).copy_(tensor)
