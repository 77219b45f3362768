"""The schema of quantization_report.json, which says what quantizing cost each tensor."""

import re
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Literal

from pydantic import BaseModel

REPORT = "quantization_report.json"
# Attention, or what takes its place, such as a state-space mixer.
ATTENTION = re.compile(r"attn|attention|mamba|\.conv\.|mixer\.([qkvo]|in|out)_proj")


class TensorError(BaseModel):
    """One module's quantization error."""

    module: str
    weight_error: float  # relative to the source's weights
    output_error: float  # relative, on the calibration tokens
    tokens: int  # the calibration tokens that reached it


class QuantizationReport(BaseModel):
    """The quantization errors of a checkpoint's modules and layers."""

    format_version: Literal[1] = 1
    tensors: list[TensorError] = []
    drift: list[float] = []  # after each layer, the hidden states' relative error; measured by gptq

    def worst(self, count: int) -> list[TensorError]:
        """List the `count` modules with the largest output error."""
        return sorted(self.tensors, key=lambda entry: -entry.output_error)[:count]

    def by_layer(self) -> dict[str, list[float]]:
        """Return each layer's attention and MLP output errors, with experts weighted by their tokens."""
        groups: dict[tuple[str, int], list[TensorError]] = defaultdict(list)
        for entry in self.tensors:
            block = "attention" if ATTENTION.search(entry.module) else "MLP"
            layer = next(int(piece) for piece in entry.module.split(".") if piece.isdecimal())
            groups[block, layer].append(entry)
        num_layers = max((layer + 1 for _, layer in groups), default=0)
        errors = {f"{block} outputs": [0.0] * num_layers for block, _ in groups}
        for (block, layer), entries in groups.items():
            mean = fmean([entry.output_error for entry in entries], [entry.tokens + 1 for entry in entries])
            errors[f"{block} outputs"][layer] = round(mean, 5)
        if self.drift:
            errors["hidden states after the layer"] = self.drift
        return errors

    def unreached_experts(self) -> list[str]:
        """List the experts to which no calibration token was routed."""
        modules = [entry.module for entry in self.tensors if not entry.tokens and ".experts." in entry.module]
        return list(dict.fromkeys(module.rpartition(".")[0] for module in modules))

    def unreached_modules(self) -> list[str]:
        """List the modules other than experts that no calibration token reached."""
        return [
            entry.module for entry in self.tensors if not entry.tokens and ".experts." not in entry.module
        ]


def read_report(folder: Path) -> QuantizationReport | None:
    """Read a checkpoint's report, or return None if it has none."""
    path = folder / REPORT
    if not path.exists():
        return None
    return QuantizationReport.model_validate_json(path.read_bytes())
