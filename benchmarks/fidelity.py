"""KL divergence of a quantized checkpoint from its source, both run by transformers in fp32."""

from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from nibbleflow.formats.nvfp4 import PackedNvfp4, dequantize


class Judge:
    """Measures the KL of checkpoints from one source, over the whole vocabulary."""

    def __init__(self, source: Path, texts: dict[str, Sequence[Sequence[int]]], device: str) -> None:
        """Run the source once on `texts`, which are sequences of token ids by kind of text."""
        self._source = source
        self._texts = texts
        self._device = device
        self._source_logprobs = self._logprobs(self._load_source())

    def divergence(self, checkpoint: Path) -> dict[str, float]:
        """Return the mean KL per token for each kind of text, with activations in full precision."""
        model = self._load_source()
        tensors = {}
        for path in checkpoint.glob("*.safetensors"):
            tensors.update(load_file(path))
        modules = [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]
        for module in modules:
            _weight_of(model, module).copy_(_dequantized_weight(tensors, module))
        kl = {}
        for kind, logprobs in self._logprobs(model).items():
            source_logprobs = self._source_logprobs[kind]
            kl[kind] = float((source_logprobs.exp() * (source_logprobs - logprobs)).sum(dim=1).mean())
        return kl

    def _load_source(self) -> torch.nn.Module:
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load(self._source, dtype=torch.float32, device_map=self._device).requires_grad_(False)

    def _logprobs(self, model: torch.nn.Module) -> dict[str, torch.Tensor]:
        """Return [num_tokens, vocab_size] for each kind of text."""

        def forward(token_ids: Sequence[int]) -> torch.Tensor:
            return model(torch.tensor([token_ids], device=self._device)).logits[0].log_softmax(dim=1)

        return {kind: torch.cat(list(map(forward, sequences))) for kind, sequences in self._texts.items()}


def _dequantized_weight(tensors: dict[str, torch.Tensor], module: str) -> torch.Tensor:
    if f"{module}.weight_packed" in tensors:  # compressed-tensors, whose global scale is a divisor
        codes = tensors[f"{module}.weight_packed"]
        global_scale = 1 / tensors[f"{module}.weight_global_scale"][0]
    else:
        codes = tensors[f"{module}.weight"]
        global_scale = tensors[f"{module}.weight_scale_2"]
    return dequantize(PackedNvfp4(codes, tensors[f"{module}.weight_scale"], global_scale))


def _weight_of(model: torch.nn.Module, module: str) -> torch.Tensor:
    """Return the model's weight, or a view into its stacked experts, for a module of the checkpoint."""
    if ".experts." not in module:
        return model.get_parameter(f"{module}.weight")
    root, expert, projection = module.rsplit(".", 2)  # transformers stacks experts, and gate on top of up
    if projection == "down_proj":
        return model.get_parameter(f"{root}.down_proj")[int(expert)]
    gate, up = model.get_parameter(f"{root}.gate_up_proj")[int(expert)].chunk(2)
    return up if projection == "up_proj" else gate
