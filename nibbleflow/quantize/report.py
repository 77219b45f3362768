"""The schema of quantization_report.json, which says what quantizing cost each tensor."""

import re
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel, model_validator

REPORT = "quantization_report.json"
Block = Literal["attention", "MLP"]  # what takes attention's place, such as a state-space mixer, counts as it


def bits_per_weight(fp8_share: float) -> float:
    """Return the bits that a quantized weight takes on average, NVFP4's block scales included."""
    return 4.5 * (1 - fp8_share) + 8 * fp8_share


class TensorError(BaseModel):
    """One module's quantization error."""

    module: str
    layer: int
    block: Block
    weight_error: float  # relative to the source's weights
    output_error: float | None  # relative, on the calibration tokens; None if none reached it
    tokens: int  # the calibration tokens that reached it

    @model_validator(mode="before")
    @classmethod
    def _upgrade_version_1(cls, entry: dict[str, Any]) -> dict[str, Any]:
        """Complete an entry of format version 1, which has only a name to tell its place."""
        if "layer" in entry:
            return entry
        return entry | {
            "layer": next(piece for piece in entry["module"].split(".") if piece.isdecimal()),
            "block": "attention" if re.search("attn|attention", entry["module"]) else "MLP",
            "output_error": entry["output_error"] if entry["tokens"] else None,
        }


class GroupSensitivity(BaseModel):
    """What a fused matrix, or a layer's experts, would cost in NVFP4."""

    group: str  # its first module, by transformers' name
    weights: int
    kl: float  # an estimate, for each token
    fp8: bool  # whether it was kept in FP8


class QuantizationReport(BaseModel):
    """The quantization errors of a checkpoint's modules and layers."""

    format_version: Literal[1, 2] = 2
    tensors: list[TensorError] = []
    drift: list[float] = []  # after each layer, the hidden states' relative error; measured by gptq
    smoothed: list[str] = []  # the GEMMs whose inputs were smoothed
    not_smoothed: list[str] = []  # those for which that would have changed the model's function
    sensitivity: list[GroupSensitivity] = []  # measured for --fp8-share, the most sensitive first

    @property
    def fp8_share(self) -> float:
        """The share of the quantized weights that are in FP8."""
        total = sum(entry.weights for entry in self.sensitivity)
        return sum(entry.weights for entry in self.sensitivity if entry.fp8) / total if total else 0

    def worst(self, count: int) -> dict[str, float]:
        """Return the largest `count` of the output errors that were measured, by module."""
        errors = {
            entry.module: entry.output_error for entry in self.tensors if entry.output_error is not None
        }
        return dict(sorted(errors.items(), key=lambda item: -item[1])[:count])

    def by_layer(self) -> dict[str, list[float]]:
        """Return each layer's attention and MLP output errors, with experts weighted by their tokens."""
        groups: dict[tuple[Block, int], list[tuple[float, int]]] = defaultdict(list)
        for entry in self.tensors:
            if entry.output_error is not None:
                groups[entry.block, entry.layer].append((entry.output_error, entry.tokens))
        num_layers = max((layer + 1 for _, layer in groups), default=0)
        errors = {f"{block} outputs": [0.0] * num_layers for block, _ in groups}
        for (block, layer), measurements in groups.items():
            output_errors, token_counts = zip(*measurements, strict=True)
            errors[f"{block} outputs"][layer] = round(fmean(output_errors, token_counts), 5)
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
