"""W4A4 emulation in transformers' model: rounds the inputs of every GEMM whose weight has an input scale."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nibbleflow.checkpoint.pretrained.folder import PretrainedCheckpoint
from nibbleflow.checkpoint.pretrained.reading import read_stored
from nibbleflow.checkpoint.pretrained.skeleton import Model, is_stacked_experts
from nibbleflow.errors import CheckpointError, Fault, UnsupportedError
from nibbleflow.formats.bits import BAD_SCALE
from nibbleflow.formats.quantization import FP8, INPUT_SCALE
from nibbleflow.formats.weight_formats import Fp8Format, Nvfp4Format
from nibbleflow.kernels.fp4.input_rounding import round_inputs, round_inputs_to_fp8

# Where each of torch's GEMMs takes its inputs. The weight is the argument after them.
INPUTS_POSITION = {
    **dict.fromkeys(("linear", "matmul", "__matmul__", "mm", "bmm"), 0),
    **dict.fromkeys(("grouped_mm", "_grouped_mm", "grouped_mm_fallback"), 0),
    "addmm": 1,
}


class InputRounding(TorchFunctionMode):
    """Knows a GEMM by its weight's memory, since stacked experts are no modules that a hook could see.

    Fused projections and a layer's experts use the largest of their input scales, as engines do.
    """

    def __init__(self, model: Model, checkpoint: PretrainedCheckpoint) -> None:
        super().__init__()
        self.scales: dict[int, torch.Tensor] = {}  # by the address of a weight's memory
        self._fp8_addresses: set[int] = set()
        self._unseen_experts: dict[int, str] = {}
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for name, kind, scale in _read_input_scales(checkpoint):
            address = _address(parameters[name])
            self.scales[address] = scale.to(parameters[name].device)
            if kind == FP8:
                self._fp8_addresses.add(address)
            module = model.get_submodule(name.rpartition(".")[0])
            if not is_stacked_experts(module):
                continue
            self._unseen_experts[address] = name
            config: Any = getattr(module, "config", None)
            # These two multiply by copies of the weights.
            if getattr(config, "_experts_implementation", None) in ("auto", "batched_mm"):
                config._experts_implementation = "grouped_mm"

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        position = INPUTS_POSITION.get(getattr(func, "__name__", ""))
        if position is not None and len(args) > position + 1:
            inputs = args[position]
            address = _address(args[position + 1])
            if address in self.scales:
                self._unseen_experts.pop(address, None)
                rounding = round_inputs_to_fp8 if address in self._fp8_addresses else round_inputs
                rounded = rounding(inputs.reshape(-1, inputs.shape[-1]), self.scales[address])
                args = (*args[:position], rounded.view(inputs.shape), *args[position + 1 :])
        return func(*args, **(kwargs or {}))

    def require_experts_seen(self) -> None:
        """Raise UnsupportedError if a pass has multiplied by a stack of experts in some unknown way."""
        if self._unseen_experts:
            name = min(self._unseen_experts.values())
            raise UnsupportedError(f"--emulate-w4a4 cannot reach the inputs of {name} in this model.")


def _read_input_scales(checkpoint: PretrainedCheckpoint) -> Iterator[tuple[str, str | None, torch.Tensor]]:
    """Yield each parameter that is stored with input scales, its kind of weight, and the largest of them."""
    for parameter, binding in checkpoint.bindings.by_parameter.items():
        weights = [checkpoint.weights[name] for name in binding.weight_names]
        formats = {
            weight.parts[INPUT_SCALE]: weight.format
            for weight in weights
            if isinstance(weight.format, Nvfp4Format | Fp8Format) and INPUT_SCALE in weight.parts
        }
        if not formats:
            continue
        if len(formats) < len(weights) or len({weight.format.kind for weight in weights}) > 1:
            raise UnsupportedError(
                f"--emulate-w4a4 needs whole matrices in 4 bits, and only some parts of {parameter} are."
            )
        stored = read_stored(checkpoint, formats, torch.device("cpu"))
        scales = {name: formats[name].scale(value) for name, value in stored.items()}
        if faults := [Fault(name, BAD_SCALE) for name, scale in scales.items() if not 0 < scale < torch.inf]:
            raise CheckpointError(checkpoint.folder, faults)
        yield parameter, weights[0].format.kind, torch.stack(list(scales.values())).amax()


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
