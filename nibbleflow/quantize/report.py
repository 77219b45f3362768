"""quantization_report.json: what quantizing cost each tensor."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Literal

from pydantic import BaseModel

REPORT = "quantization_report.json"


class TensorError(BaseModel):
    module: str
    weight_error: float  # relative to the source's weights
    output_error: float  # relative, on the calibration tokens
    tokens: int  # that reached it


class QuantizationReport(BaseModel):
    format_version: Literal[1] = 1
    tensors: list[TensorError] = []
    drift: list[float] = []  # after each layer, the hidden states' relative error; measured by gptq

    def worst(self, count: int) -> list[TensorError]:
        return sorted(self.tensors, key=lambda entry: -entry.output_error)[:count]

    def by_layer(self) -> dict[str, list[float]]:
        """The output error of each layer's attention and MLP, with experts weighted by their tokens."""
        groups: dict[tuple[str, int], list[TensorError]] = defaultdict(list)
        for entry in self.tensors:
            part = "attention" if ".self_attn." in entry.module else "MLP"
            groups[part, int(entry.module.split(".")[2])].append(entry)
        layers = max((layer + 1 for _, layer in groups), default=0)
        errors = {f"{part} outputs": [0.0] * layers for part, _ in groups}
        for (part, layer), entries in groups.items():
            mean = fmean([entry.output_error for entry in entries], [entry.tokens + 1 for entry in entries])
            errors[f"{part} outputs"][layer] = round(mean, 5)
        return errors | ({"hidden states after the layer": self.drift} if self.drift else {})

    def unreached_experts(self) -> list[str]:
        idle = (entry.module for entry in self.tensors if not entry.tokens and ".experts." in entry.module)
        return list(dict.fromkeys(module.rpartition(".")[0] for module in idle))


def read_report(folder: Path) -> QuantizationReport | None:
    return (
        QuantizationReport.model_validate_json((folder / REPORT).read_bytes())
        if (folder / REPORT).exists()
        else None
    )
