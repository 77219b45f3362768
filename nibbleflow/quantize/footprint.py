"""Estimates from a model's configuration how large its candidates are, and what making them takes."""

from dataclasses import dataclass
from typing import Any

import torch

from nibbleflow.checkpoint.pretrained.skeleton import (
    build_skeleton,
    decoder_layers,
    is_linear,
    is_stacked_experts,
    is_transposed,
)
from nibbleflow.formats.quantization import BLOCK, W4A16, Nvfp4
from nibbleflow.quantize.options import Recipe
from nibbleflow.quantize.report import bits_per_weight
from nibbleflow.quantize.selection import ALWAYS_16_BITS

FP32_BYTES = 4
BF16_BYTES = 2
LAYER_COPIES = 4  # the layer, the next one that is read meanwhile, and the recipe's working copies
HESSIAN_COPIES = 4  # the inputs' two statistics, and their factors
ACTIVATION_COPIES = 4  # a layer's inputs and outputs, in the source and in the candidate


@dataclass(frozen=True)
class Footprint:
    """The numbers of a model's weights, counted on transformers' model without loading any."""

    total: int
    largest_layer: int
    quantizable: dict[str, int]  # by module
    hidden_size: int
    widest_input: int

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Footprint":
        """Count the weights of the model that a configuration describes."""
        model = build_skeleton(config)
        layers = decoder_layers(model)
        quantizable = {}
        widest_input = 0
        for path, layer in layers.items():
            for name, module in layer.named_modules():
                if not (
                    is_stacked_experts(module) or (is_linear(module) and not ALWAYS_16_BITS.search(name))
                ):
                    continue
                matrices = [matrix for matrix in module.parameters(recurse=False) if matrix.ndim > 1]
                widths = [matrix.shape[-2 if is_transposed(module) else -1] for matrix in matrices]
                widest_input = max(widest_input, *widths)
                if not any(width % BLOCK for width in widths):
                    quantizable[f"{path}.{name}"] = sum(matrix.numel() for matrix in matrices)
        largest_layer = max(map(_count, layers.values()))
        hidden_size = model.get_input_embeddings().weight.shape[-1]
        return cls(_count(model), largest_layer, quantizable, hidden_size, widest_input)

    def plain_bytes(self, source_bytes: int) -> int:
        """Return the bytes of a weight that is not quantized, which keeps its type from the source."""
        return FP32_BYTES if source_bytes > 3 * self.total else BF16_BYTES

    def candidate_bytes(self, recipe: Recipe, source_bytes: int) -> int:
        """Estimate the size of the shards that a recipe writes."""
        is_excluded = Nvfp4(W4A16, recipe.exclude).excludes_module
        quantized = sum(count for module, count in self.quantizable.items() if not is_excluded(module))
        plain = (self.total - quantized) * self.plain_bytes(source_bytes)
        return plain + round(quantized * bits_per_weight(recipe.fp8_share) / 8)

    def serving_bytes(self, is_on_gpu: bool) -> int:
        """Return the memory that the source's weights take when all of them are loaded."""
        return self.total * (BF16_BYTES if is_on_gpu else FP32_BYTES)

    def quantizing_bytes(self, recipe: Recipe, num_tokens: int, is_sampling: bool, is_on_gpu: bool) -> int:
        """Estimate the memory that a recipe works in, on this many calibration tokens."""
        values = LAYER_COPIES * self.largest_layer + ACTIVATION_COPIES * num_tokens * self.hidden_size
        if recipe.is_sequential:
            values += HESSIAN_COPIES * self.widest_input**2
        whole_model = self.serving_bytes(is_on_gpu) if recipe.modelopt_config or is_sampling else 0
        return max(values * FP32_BYTES, whole_model)


def _count(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
