"""Finds the places in a layer where channels can be scaled down, and back up, without changing its function.

Shapes and the order of calls suggest each place. Only a run of the layer on calibration text confirms it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from nibbleflow.checkpoint.pretrained.skeleton import is_linear, is_transposed
from nibbleflow.quantize.calibrate.balance import probe_factors
from nibbleflow.quantize.calibrate.experts import StackedExperts
from nibbleflow.quantize.calibrate.paused_forward import LayerCall, hidden_states_of
from nibbleflow.quantize.selection import Target

TOLERANCE = 1e-3  # of what the layer adds to its input
ROWS_COMPARED = 8
FoldKey = tuple[str, str, int, float]  # the same in every layer of a kind


class LoadedLayer(NamedTuple):
    """A decoder layer whose weights are in memory."""

    path: str
    module: torch.nn.Module
    experts: dict[Any, StackedExperts]  # by their modules
    targets: list[Target]

    def run(self, call: LayerCall) -> torch.Tensor:
        """Run the layer with a cheap stand-in for its experts, which depends on their inputs and routing."""
        for module, experts in self.experts.items():
            module.forward = experts.stand_in
        try:
            return hidden_states_of(call.run(self.module))
        finally:
            for module in self.experts:
                del module.forward


@dataclass(eq=False)
class Fold:
    """A module's last output channels, and the columns of the matrices that read them."""

    layer: LoadedLayer
    producer: str  # a norm or a linear module, by its name within the layer
    consumers: list[str]
    channel_of_column: torch.Tensor  # with grouped queries, several columns read one channel of the values
    num_channels: int
    offset: float = 0  # that a norm adds to its weight

    @property
    def key(self) -> FoldKey:
        return self.producer, self.consumers[0], self.num_channels, self.offset

    def parameters(self) -> list[str]:
        """Name the parameters that the fold changes, within the layer. Stacked experts are left out."""
        modules = {name: self.layer.module.get_submodule(name) for name in (self.producer, *self.consumers)}
        names = [f"{name}.weight" for name, module in modules.items() if module not in self.layer.experts]
        if getattr(modules[self.producer], "bias", None) is not None:
            names.append(f"{self.producer}.bias")
        return names

    def apply(self, factors: torch.Tensor) -> Callable[[], None]:
        """Divide the channels by `factors`, and multiply the columns by them. Return what undoes that."""
        undo = ExitStack()

        def replace(owner: Any, attribute: str, value: torch.Tensor) -> None:
            undo.callback(setattr, owner, attribute, getattr(owner, attribute))
            setattr(owner, attribute, value)

        producer: Any = self.layer.module.get_submodule(self.producer)
        weight = producer.weight
        is_by_row = weight.ndim == 2 and not is_transposed(producer)
        divisors = torch.ones(weight.shape[0 if is_by_row else -1], device=factors.device)
        divisors[-self.num_channels :] = factors
        replace(
            weight,
            "data",
            (weight + self.offset) / (divisors[:, None] if is_by_row else divisors) - self.offset,
        )
        if getattr(producer, "bias", None) is not None:
            replace(producer.bias, "data", producer.bias / divisors)
        column_factors = factors[self.channel_of_column]
        for name in self.consumers:
            consumer: Any = self.layer.module.get_submodule(name)
            if experts := self.layer.experts.get(consumer):
                replace(experts, "input_factors", experts.input_factors * column_factors)
            else:
                by_column = column_factors[:, None] if is_transposed(consumer) else column_factors
                replace(consumer.weight, "data", consumer.weight * by_column)
        return undo.close


class FoldFinder:
    """Finds each layer's folds, and remembers the guesses that an earlier layer has refuted."""

    def __init__(self) -> None:
        self._refuted: set[FoldKey] = set()

    def find(
        self, layer: LoadedLayer, call: LayerCall, wanted: set[str], may_change: Callable[[Fold], bool]
    ) -> list[Fold]:
        """Find at most one sound fold for the inputs of each `wanted` module."""
        inputs: dict[str, torch.Tensor] = {}
        norm_outputs: dict[str, torch.Tensor] = {}
        with _recording(layer, inputs, norm_outputs):
            expected = layer.run(call)
        if not isinstance(expected, torch.Tensor) or expected.shape != call.hidden_states.shape:
            return []
        handed_on = torch.tensor(call.fingerprint())
        tolerance = TOLERANCE * (expected - call.hidden_states).norm()

        def keeps_function(fold: Fold) -> bool:
            undo = fold.apply(probe_factors(fold.num_channels, expected.device))
            is_close = bool((layer.run(call) - expected).norm() <= tolerance)
            undo()
            # A layer may also leave its keys and values among its arguments, for later layers.
            return is_close and torch.allclose(torch.tensor(call.fingerprint()), handed_on, rtol=TOLERANCE)

        folds = []
        remaining = set(wanted)
        guesses = [*_norm_guesses(layer, inputs, norm_outputs), *_sibling_guesses(layer, inputs)]
        for fold in guesses:
            if remaining.isdisjoint(fold.consumers) or fold.key in self._refuted or not may_change(fold):
                continue
            if keeps_function(fold):
                folds.append(fold)
                remaining.difference_update(fold.consumers)
            else:
                self._refuted.add(fold.key)
        return folds


@contextmanager
def _recording(
    layer: LoadedLayer, inputs: dict[str, torch.Tensor], norm_outputs: dict[str, torch.Tensor]
) -> Iterator[None]:
    """Record some rows of each matrix's input and of each norm's output, in the order of the calls."""

    def record(records: dict[str, torch.Tensor], name: str, values: object) -> None:
        if isinstance(values, torch.Tensor) and values.numel():
            records.setdefault(name, values.reshape(-1, values.shape[-1])[:ROWS_COMPARED].clone())

    def record_input(name: str, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        record(inputs, name, next(iter([*args, *kwargs.values()]), None))

    def record_output(name: str, _module: object, _args: object, output: object) -> None:
        record(norm_outputs, name, output)

    with ExitStack() as hooks:
        for name, module in layer.module.named_modules():
            weight = module._parameters.get("weight")
            dims = 0 if weight is None else weight.ndim
            if dims == 2 or module in layer.experts:
                hooks.enter_context(
                    module.register_forward_pre_hook(partial(record_input, name), with_kwargs=True)
                )
            elif dims == 1:
                hooks.enter_context(module.register_forward_hook(partial(record_output, name)))
        yield


def _norm_guesses(
    layer: LoadedLayer, inputs: dict[str, torch.Tensor], norm_outputs: dict[str, torch.Tensor]
) -> Iterator[Fold]:
    """Pair each norm with all that reads its output, routers included."""
    for norm, output in norm_outputs.items():
        consumers = [name for name, values in inputs.items() if torch.equal(values, output)]
        width = output.shape[1]
        fits = all(_columns(layer, name) == width for name in consumers)
        if consumers and fits and len(layer.module.get_parameter(f"{norm}.weight")) == width:
            for offset in (0, 1):  # Gemma's norms, and others, multiply by one plus their weight
                yield Fold(layer, norm, consumers, torch.arange(width, device=output.device), width, offset)


def _sibling_guesses(layer: LoadedLayer, inputs: dict[str, torch.Tensor]) -> Iterator[Fold]:
    """Pair each linear module with the last rows of one before it, as o with v, and down with up."""
    linears = [name for name in inputs if is_linear(layer.module.get_submodule(name))]
    for place, consumer in enumerate(linears):
        parent = consumer.rpartition(".")[0]
        columns = torch.arange(inputs[consumer].shape[1], device=inputs[consumer].device)
        channel_of_column = columns
        num_channels = len(columns)
        attention = layer.module.get_submodule(parent)
        queries_per_kv = getattr(attention, "num_key_value_groups", 1)
        head_dim = getattr(attention, "head_dim", len(columns))
        if queries_per_kv > 1 and len(columns) % (head_dim * queries_per_kv) == 0:
            channel_of_column = columns // (head_dim * queries_per_kv) * head_dim + columns % head_dim
            num_channels //= queries_per_kv
        for producer in reversed(linears[:place]):
            module: Any = layer.module.get_submodule(producer)
            rows = module.weight.shape[1 if is_transposed(module) else 0]
            if producer.rpartition(".")[0] == parent and rows >= num_channels:
                yield Fold(layer, producer, [consumer], channel_of_column, num_channels)


def _columns(layer: LoadedLayer, name: str) -> int:
    module: Any = layer.module.get_submodule(name)
    if experts := layer.experts.get(module):
        return len(experts.input_factors)
    return module.weight.shape[0 if is_transposed(module) else 1]
