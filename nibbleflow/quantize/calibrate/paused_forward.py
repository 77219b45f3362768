"""Runs a model's own forward pass as a coroutine, which pauses wherever it would call a decoder layer.

So masks, position embeddings and whatever else a family hands from layer to layer are exactly its own,
and only the layer at which every batch is waiting has to be in memory.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from greenlet import GreenletExit, getcurrent, greenlet

from nibbleflow.checkpoint.pretrained.skeleton import Model, decoder_layers


class LayerCall(NamedTuple):
    """The arguments with which the model called one of its layers."""

    layer_index: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def hidden_states(self) -> torch.Tensor:
        """The layer's input."""
        return self.args[0] if self.args else self.kwargs["hidden_states"]

    def run(self, layer: torch.nn.Module) -> Any:
        """Run the layer on a copy of its input, which it may change in place."""
        call = self.with_hidden_states(self.hidden_states.clone())
        return type(layer).forward(layer, *call.args, **call.kwargs)

    def with_hidden_states(self, hidden_states: torch.Tensor) -> "LayerCall":
        """Return the same call with another input."""
        if self.args:
            return self._replace(args=(hidden_states, *self.args[1:]))
        return self._replace(kwargs=self.kwargs | {"hidden_states": hidden_states})

    def fingerprint(self) -> list[float]:
        """Sum each tensor among the arguments, to tell whether a resumed run has reached the same state."""
        return [
            float(tensor.real.nan_to_num().sum(dtype=torch.float64))  # Llama 4's rotations are complex
            for tensor in _tensors_in([self.args, self.kwargs])
        ]


class PausedForward:
    """One batch on its way through a model that `pause_at_layers` has prepared."""

    def __init__(self, model: Model, input_ids: torch.Tensor) -> None:
        self.last_output: Any = None
        self._coroutine = greenlet(partial(model, input_ids=input_ids, use_cache=False))
        self.call = self._switch()

    def resume(self, output: Any) -> None:
        """Hand the model its layer's output, and run until it calls the next.

        `call` is None after the last.
        """
        self.last_output = output
        self.call = self._switch(output)

    def close(self) -> None:
        """Unwind the forward pass, which frees its tensors."""
        self._coroutine.throw()

    def _switch(self, *output: Any) -> LayerCall | None:
        paused_at = self._coroutine.switch(*output)
        return paused_at if isinstance(paused_at, LayerCall) else None


def pause_at_layers(model: Model) -> None:
    """Make each decoder layer pause the forward pass, and make the pass end before the head."""
    layers = decoder_layers(model)
    for index, layer in enumerate(layers.values()):
        layer.forward = partial(_pause, index)
    text_decoder(model).register_forward_hook(_end)


def text_decoder(model: Model) -> torch.nn.Module:
    """Return the module that runs the decoder layers and the final norm."""
    return model.get_submodule(next(iter(decoder_layers(model))).rsplit(".", 2)[0])


def hidden_states_of(output: Any) -> Any:
    """Take the hidden states from what a layer returns."""
    return output[0] if isinstance(output, tuple | list) else output


def _pause(layer_index: int, *args: Any, **kwargs: Any) -> Any:
    driver = getcurrent().parent
    assert driver is not None
    return driver.switch(LayerCall(layer_index, args, kwargs))


def _end(*_: object) -> NoReturn:
    raise GreenletExit


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(member)
