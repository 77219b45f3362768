"""quantization_report.json: what quantizing cost each tensor."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

REPORT = "quantization_report.json"


class TensorError(BaseModel):
    module: str
    weight_error: float  # relative to the source's weights
    output_error: float  # relative, on the calibration tokens
    tokens: int  # that reached it


class Report(BaseModel):
    format_version: Literal[1] = 1
    tensors: list[TensorError] = []
    drift: list[float] = []  # after each layer, the hidden states' relative error; measured by gptq

    def worst(self, count: int) -> list[TensorError]:
        return sorted(self.tensors, key=lambda entry: -entry.output_error)[:count]

    def unreached_experts(self) -> list[str]:
        idle = (entry.module for entry in self.tensors if not entry.tokens and ".experts." in entry.module)
        return list(dict.fromkeys(module.rpartition(".")[0] for module in idle))


def read_report(folder: Path) -> Report | None:
    return Report.model_validate_json((folder / REPORT).read_bytes()) if (folder / REPORT).exists() else None
