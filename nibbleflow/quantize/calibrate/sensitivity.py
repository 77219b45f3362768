"""Measures what each group of GEMMs would cost in NVFP4, by one pass forward and one backward.

To second order, an error e in a GEMM's output adds (g e)² / 2 to the KL divergence, where g is the gradient
of the log-probability of a token that the model samples. Both passes hold one layer at a time, and each
layer's input waits on the disk in between.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from nibbleflow.checkpoint.pretrained.folder import PretrainedCheckpoint
from nibbleflow.checkpoint.pretrained.skeleton import is_transposed
from nibbleflow.kernels.fp4.fake_quantize import fake_quantize
from nibbleflow.kernels.fp4.input_rounding import round_inputs
from nibbleflow.kernels.fp4.rounding import global_scale_for
from nibbleflow.quantize.calibrate.balance import smoothing_factors
from nibbleflow.quantize.calibrate.experts import StackedExperts
from nibbleflow.quantize.calibrate.layer_loader import LayerLoader
from nibbleflow.quantize.calibrate.paused_forward import LayerCall, hidden_states_of, text_decoder
from nibbleflow.quantize.options import Recipe
from nibbleflow.quantize.selection import Selection
from nibbleflow.settings import work_folder

NUM_ROWS = {"cpu": 12, "cuda": 48}
ROW_TOKENS = 160
# Of rounding to the nearest, the part of the weights' error that each recipe leaves.
REMAINING_ERROR = {"max": 1.0, "search": 0.75, "gptq": 0.45}


class _DecoderFinished(Exception):
    """The model has run up to its head."""

    def __init__(self, output: Any) -> None:
        self.output = output


def measure_sensitivity(
    source: PretrainedCheckpoint,
    selection: Selection,
    recipe: Recipe,
    sequences: list[list[int]],
    device: torch.device,
) -> dict[str, float]:
    """Estimate the KL for each token that each group of targets causes by being in NVFP4."""
    input_ids = _even_rows(sequences, device)
    with work_folder() as folder, torch.enable_grad():
        measurement = _Measurement(LayerLoader(source, device), selection, recipe, folder)
        measurement.backward(measurement.forward(input_ids))
    return {group: float(total) / 2 / input_ids.numel() for group, total in measurement.totals.items()}


def _even_rows(sequences: list[list[int]], device: torch.device) -> torch.Tensor:
    """Make rows of one length from all over the calibration text, each beginning as a text does."""
    num_rows = NUM_ROWS[device.type]
    length = min(ROW_TOKENS, max(map(len, sequences)))
    starts = range(0, len(sequences), -(-len(sequences) // num_rows))
    rows = [list(chain(*sequences[start:], *sequences[:start]))[:length] for start in starts]
    return torch.tensor(rows, device=device)


class _Measurement:
    """The two passes, and the sums of (g e)² that they give for each group."""

    def __init__(self, loader: LayerLoader, selection: Selection, recipe: Recipe, folder: Path) -> None:
        self.totals: dict[str, Any] = defaultdict(float)
        self._loader = loader
        self._selection = selection
        self._recipe = recipe
        self._folder = folder
        self._calls: list[LayerCall] = []  # without their inputs
        self._roundings = (
            [self._round_weight] if recipe.weight_only else [self._round_weight, self._round_inputs]
        )

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        """Run the model, and return the gradient at its last layer's output."""
        loader = self._loader
        self._num_texts = len(input_ids)
        loader.load_outside_layers()
        for index, layer in enumerate(loader.layers.values()):
            layer.forward = partial(self._forward_layer, index)
        decoder = text_decoder(loader.model)
        try:
            with decoder.register_forward_hook(_finish):
                loader.model(input_ids=input_ids, use_cache=False)
        except _DecoderFinished as finished:
            output = finished.output

        # The model's own code scales and caps the logits, so it runs again for each row, with no decoder.
        loader.load_head()
        generator = torch.Generator(input_ids.device).manual_seed(0)
        final_states = output.last_hidden_state.detach().requires_grad_()
        for row in range(len(input_ids)):
            row_output = type(output)(last_hidden_state=final_states[row : row + 1])
            decoder.forward = partial(_return, row_output)
            logprobs = (
                loader.model(input_ids=input_ids[row : row + 1], use_cache=False).logits[0].log_softmax(dim=1)
            )
            logprobs.gather(1, logprobs.exp().multinomial(1, generator=generator)).sum().backward()
        for module in (loader.model.get_input_embeddings(), loader.model.get_output_embeddings()):
            loader.unload_module(module)
        return torch.autograd.grad(output.last_hidden_state, self._last_output, final_states.grad)[0]

    def backward(self, gradient: torch.Tensor) -> None:
        """Take the gradient back through the layers, adding to `totals` at each GEMM."""
        while self._calls:
            call = self._calls.pop()
            hidden_states = load_file(self._input_file(), str(gradient.device))[
                "hidden_states"
            ].requires_grad_()
            with self._loaded(call.layer_index, is_measured=True) as layer:
                output = hidden_states_of(call.with_hidden_states(hidden_states).run(layer))
                (gradient,) = torch.autograd.grad(output, hidden_states, gradient)

    def _forward_layer(self, index: int, *args: Any, **kwargs: Any) -> Any:
        call = LayerCall(index, args, kwargs)
        save_file({"hidden_states": call.hidden_states.detach().contiguous()}, self._input_file())
        self._calls.append(call.with_hidden_states(torch.empty(0)))
        with torch.no_grad(), self._loaded(index, is_measured=False) as layer:
            output = call.run(layer)
        if index == len(self._loader.layers) - 1:
            self._last_output = hidden_states_of(output).requires_grad_()
        return output

    def _input_file(self) -> Path:
        return self._folder / f"{len(self._calls)}.safetensors"

    @contextmanager
    def _loaded(self, index: int, is_measured: bool) -> Iterator[torch.nn.Module]:
        loader = self._loader
        path = loader.layer_paths[index]
        targets = self._selection.targets[path] if is_measured else []
        with loader.loaded(path, loader.read_layer(index), targets) as stacks, ExitStack() as hooks:
            for module, experts in stacks.items():
                module.forward = partial(self._forward_experts, experts)
                hooks.callback(delattr, module, "forward")
            for target in (target for target in targets if not target.layout.experts):
                for module in map(loader.owner, target.parameters):
                    hooks.enter_context(
                        module.register_forward_hook(partial(self._watch_linear, target.group))
                    )
            yield loader.layers[path]

    def _forward_experts(self, experts: StackedExperts, *args: Any, **kwargs: Any) -> torch.Tensor:
        tokens = experts.read_call(*args, **kwargs)
        output = experts.forward(tokens)
        if experts.down_target:
            with torch.no_grad():
                errors = [experts.forward(tokens, change) - output for change in self._roundings]
            self._watch(experts.down_target.group, output, *errors)
        return experts.as_returned(output)

    def _watch_linear(self, group: str, module: Any, args: tuple[torch.Tensor], output: torch.Tensor) -> None:
        if not output.numel():
            return
        with torch.no_grad():
            inputs = args[0].reshape(-1, args[0].shape[-1])
            weight = module.weight.T if is_transposed(module) else module.weight
            exact = inputs @ weight.T
            errors = [
                torch.nn.functional.linear(*change(inputs, weight)) - exact for change in self._roundings
            ]
        self._watch(group, output, *errors)

    def _watch(
        self,
        group: str,
        output: torch.Tensor,
        weight_error: torch.Tensor,
        input_error: torch.Tensor | None = None,
    ) -> None:
        """Add the errors [tokens, outputs] to the group's total, once the output's gradient is known.

        Independent terms are squared apart, since their cross terms would only add noise. A weight's error is
        the same for all of a text's tokens, and an input's for all of a token's outputs.
        """

        def add(gradient: torch.Tensor) -> None:
            gradient = gradient.reshape(weight_error.shape)
            num_texts = self._num_texts if len(gradient) % self._num_texts == 0 else 1
            by_text = (gradient * weight_error).unflatten(0, (num_texts, -1))
            self.totals[group] += by_text.sum(dim=1).square().sum()
            if input_error is not None:
                self.totals[group] += (gradient * input_error).sum(dim=1).square().sum()

        if output.requires_grad:
            output.register_hook(add)

    def _round_weight(self, inputs: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, weight = self._smoothed(inputs, weight)
        return inputs, weight.lerp(fake_quantize(weight), REMAINING_ERROR[self._recipe.name])

    def _round_inputs(self, inputs: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, weight = self._smoothed(inputs, weight)
        return round_inputs(inputs, global_scale_for(inputs.abs().amax())), weight

    def _smoothed(self, inputs: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if not self._recipe.smooths:
            return inputs, weight
        factors = smoothing_factors(inputs.square().sum(dim=0), weight.square().sum(dim=0))
        return inputs / factors, weight * factors


def _finish(_module: object, _args: object, output: Any) -> None:
    raise _DecoderFinished(output)


def _return(output: Any, *_args: object, **_kwargs: object) -> Any:
    return output
