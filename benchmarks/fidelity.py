"""KL divergence of a quantized checkpoint from its source, both run by transformers in fp32."""

from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from nibbleflow.formats.nvfp4 import Packed, dequantize


class Judge:
    def __init__(self, source: Path, texts: dict[str, Sequence[Sequence[int]]], device: str) -> None:
        self._source = source
        self._texts = texts
        self._device = device
        self._expected = self._logprobs(self._load())

    def divergence(self, checkpoint: Path) -> dict[str, float]:
        """The mean over each text's tokens, with activations in full precision."""
        model = self._load()
        tensors = {n: t for path in checkpoint.glob("*.safetensors") for n, t in load_file(path).items()}
        for module in (
            name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")
        ):
            if f"{module}.weight_packed" in tensors:  # compressed-tensors, whose global scale is a divisor
                codes = tensors[f"{module}.weight_packed"]
                scale = 1 / tensors[f"{module}.weight_global_scale"][0]
            else:
                codes = tensors[f"{module}.weight"]
                scale = tensors[f"{module}.weight_scale_2"]
            _weight_of(model, module).copy_(
                dequantize(Packed(codes, tensors[f"{module}.weight_scale"], scale))
            )
        return {
            name: float((self._expected[name].exp() * (self._expected[name] - found)).sum(dim=1).mean())
            for name, found in self._logprobs(model).items()
        }

    def _load(self) -> torch.nn.Module:
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load(self._source, dtype=torch.float32, device_map=self._device).requires_grad_(False)

    def _logprobs(self, model: torch.nn.Module) -> dict[str, torch.Tensor]:
        def of(tokens: Sequence[int]) -> torch.Tensor:
            return model(torch.tensor([tokens], device=self._device)).logits[0].log_softmax(dim=1)

        return {name: torch.cat(list(map(of, sequences))) for name, sequences in self._texts.items()}


def _weight_of(model: torch.nn.Module, module: str) -> torch.Tensor:
    if ".experts." not in module:
        return model.get_parameter(f"{module}.weight")
    root, expert, part = module.rsplit(".", 2)  # transformers stacks experts, and gate on top of up
    if part == "down_proj":
        return model.get_parameter(f"{root}.down_proj")[int(expert)]
    return model.get_parameter(f"{root}.gate_up_proj")[int(expert)].chunk(2)[part == "up_proj"]
