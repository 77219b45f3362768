"""Smoothing: evens out the channels of each GEMM's inputs, and folds the difference into the weights.

NVFP4 rounds 16 activations under one scale, so a single large channel costs the other 15 their precision.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from nibbleflow.checkpoint.pretrained.folder import PretrainedCheckpoint, tied_parameters
from nibbleflow.checkpoint.pretrained.skeleton import is_transposed
from nibbleflow.checkpoint.tensors import as_bytes
from nibbleflow.formats.quantization import FLOATS, NVFP4
from nibbleflow.formats.values import DTYPES
from nibbleflow.quantize.background import BackgroundWriter
from nibbleflow.quantize.calibrate.balance import smoothing_factors
from nibbleflow.quantize.calibrate.batches import Batch
from nibbleflow.quantize.calibrate.folds import Fold, FoldFinder, LoadedLayer
from nibbleflow.quantize.calibrate.layer import token_importance
from nibbleflow.quantize.calibrate.paused_forward import LayerCall
from nibbleflow.quantize.output_layout import OutputLayout
from nibbleflow.quantize.report import QuantizationReport
from nibbleflow.quantize.selection import OutputNames, Selection, Target

MAX_BATCHES = 6  # on which the channels' sizes are measured
MIN_PROBE_LENGTH = 32


def foldable_parameters(
    source: PretrainedCheckpoint, selection: Selection, layout: OutputLayout
) -> dict[str, str]:
    """Map each unquantized parameter that smoothing may change to its name in the output."""
    output_name = OutputNames(source)
    ties = tied_parameters(source.skeleton)
    tied = {*ties, *ties.values()}
    foldable = {}
    for path in (path for path, targets in selection.targets.items() if targets):
        for parameter, values in source.skeleton.get_submodule(path).named_parameters(prefix=path):
            binding = source.bindings.by_parameter.get(parameter)
            if binding is None or binding.converter or parameter in tied or values.ndim > 2:
                continue
            name = output_name(binding.weight_names[0])
            if name in layout.carried and layout.headers[name][0] in FLOATS:
                foldable[parameter] = name
    return foldable


class Smoothing:
    """Smooths each layer before it is calibrated, and writes its `foldable` parameters, changed or not."""

    def __init__(
        self,
        foldable: dict[str, str],
        layout: OutputLayout,
        writer: BackgroundWriter,
        report: QuantizationReport,
    ) -> None:
        self._foldable = foldable
        self._dtypes = {parameter: DTYPES[layout.headers[name][0]] for parameter, name in foldable.items()}
        self._writer = writer
        self._report = report
        self._finder = FoldFinder()

    def smooth_layer(self, layer: LoadedLayer, batches: list[Batch], calls: list[LayerCall]) -> None:
        """Smooth the inputs of the layer's NVFP4 GEMMs. `calls` has the 16-bit model's for each batch."""
        targets = [target for target in layer.targets if target.kind == NVFP4]
        if calls and targets:
            self._fold(layer, targets, batches, calls)
        for parameter, values in layer.module.named_parameters(prefix=layer.path):
            if parameter in self._foldable:
                stored = values.data.to(self._dtypes[parameter])
                values.data = stored.to(values.dtype)
                self._writer.write({self._foldable[parameter]: as_bytes(stored.cpu().contiguous())})

    def _fold(
        self, layer: LoadedLayer, targets: list[Target], batches: list[Batch], calls: list[LayerCall]
    ) -> None:
        wanted = {name for target in targets for name in _modules_of(layer, target)}
        # Among a few tokens, attention hardly depends on queries and keys, so a false fold could pass.
        probes = [
            call
            for batch, call in zip(batches, calls, strict=True)
            if batch.input_ids.shape[1] >= MIN_PROBE_LENGTH
        ]
        if not probes:
            self._report.not_smoothed += [target.label for target in targets]
            return
        probe = min(probes, key=lambda call: call.hidden_states.numel())
        folds = self._finder.find(layer, probe, wanted, partial(self._may_change, layer))
        for fold, input_squares in _measure_inputs(layer, folds, batches, calls).items():
            weight_squares = sum(_column_squares(layer, name) for name in fold.consumers if name in wanted)
            factors = smoothing_factors(_by_channel(fold, input_squares), _by_channel(fold, weight_squares))
            fold.apply(self._exact_for_storage(layer, fold, factors))

        smoothed = {name for fold in folds for name in fold.consumers}
        for target in targets:
            is_smoothed = smoothed.issuperset(_modules_of(layer, target))
            experts = layer.experts.get(layer.module.get_submodule(_modules_of(layer, target)[0]))
            if experts and target is experts.down_target:
                is_smoothed = experts.enable_smoothing(probe.hidden_states)
            (self._report.smoothed if is_smoothed else self._report.not_smoothed).append(target.label)

    def _may_change(self, layer: LoadedLayer, fold: Fold) -> bool:
        """Say whether all that a fold changes will be written. A GEMM that stays in 16 bits gives no rows."""
        quantized = {parameter for target in layer.targets for parameter in target.parameters}
        producer = layer.module.get_parameter(f"{fold.producer}.weight")
        if producer.ndim == 2 and f"{layer.path}.{fold.producer}.weight" not in quantized:
            return False
        modules = map(layer.module.get_submodule, fold.consumers)
        if any(module in layer.experts and not layer.experts[module].down_target for module in modules):
            return False
        names = [f"{layer.path}.{name}" for name in fold.parameters()]
        return all(name in quantized or name in self._foldable for name in names)

    def _exact_for_storage(self, layer: LoadedLayer, fold: Fold, factors: torch.Tensor) -> torch.Tensor:
        """Adjust a norm's factors, so that its new weight needs no rounding to 16 bits."""
        dtype = self._dtypes.get(f"{layer.path}.{fold.producer}.weight")
        if dtype is None:
            return factors
        gain = layer.module.get_parameter(f"{fold.producer}.weight") + fold.offset
        new_gain = (gain / factors - fold.offset).to(dtype).float() + fold.offset
        exact = gain / new_gain
        return exact.where(exact.isfinite() & (exact > 0), 1)


def _modules_of(layer: LoadedLayer, target: Target) -> list[str]:
    """Name a target's modules within the layer."""
    return [name.removeprefix(f"{layer.path}.").rpartition(".")[0] for name in target.parameters]


def _measure_inputs(
    layer: LoadedLayer, folds: list[Fold], batches: list[Batch], calls: list[LayerCall]
) -> dict[Fold, torch.Tensor]:
    """Sum the squares in each column of each fold's inputs."""
    sums = {fold: torch.zeros_like(fold.channel_of_column, dtype=torch.float32) for fold in folds}

    def add(fold: Fold, batch: Batch, importance: torch.Tensor, _: object, *arguments: Any) -> None:
        args, kwargs = arguments
        squares = batch.real_rows(next(iter([*args, *kwargs.values()]))).square()
        is_normed = layer.module.get_parameter(f"{fold.producer}.weight").ndim == 1
        # A text's first token has a huge residual, on which errors hardly count.
        sums[fold] += (
            squares.sum(dim=0) if is_normed or len(squares) != len(importance) else importance @ squares
        )

    step = -(-len(batches) // MAX_BATCHES)
    for batch, call in zip(batches[::step], calls[::step], strict=True):
        with ExitStack() as hooks:
            for fold in folds:
                hook = partial(add, fold, batch, token_importance(batch, call))
                consumer = layer.module.get_submodule(fold.consumers[0])
                hooks.enter_context(consumer.register_forward_pre_hook(hook, with_kwargs=True))
            if folds:
                layer.run(call)
    return sums


def _column_squares(layer: LoadedLayer, name: str) -> torch.Tensor:
    module: Any = layer.module.get_submodule(name)
    if experts := layer.experts.get(module):
        return experts.column_squares()
    return module.weight.square().sum(dim=1 if is_transposed(module) else 0)


def _by_channel(fold: Fold, by_column: Any) -> torch.Tensor:
    """Add up the columns that read each channel. Each has as many, so sorting lines them up."""
    return by_column[fold.channel_of_column.argsort(stable=True)].view(fold.num_channels, -1).sum(dim=1)
