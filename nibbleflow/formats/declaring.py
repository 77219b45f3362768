"""Writes the sections in which an export's configuration declares its quantization."""

import re
from collections.abc import Mapping
from typing import Any

from nibbleflow.formats.declaration import FP4_ARGUMENTS, FP8_ARGUMENTS, PACKED_FP8, PACKED_NVFP4
from nibbleflow.formats.quantization import (
    BLOCK,
    COMPRESSED_TENSORS,
    FP8,
    MIXED_PRECISION,
    MODELOPT,
    NVFP4,
    Nvfp4,
)

EXPERTS = ".experts"
ONE_EXPERT = re.compile(r"(?<=\.experts)\.\d+\.\w+$")
Section = dict[str, Any]


def declare(
    nvfp4: Nvfp4, module_kinds: Mapping[str, str], producer: dict[str, str]
) -> tuple[Section, Section | None]:
    """Return config.json's `quantization_config`, and hf_quant_config.json if the dialect has one.

    `module_kinds` says of each quantized module whether it is in NVFP4 or in FP8.
    """
    targets = {NVFP4: ["Linear"]}
    if FP8 in module_kinds.values():
        # Both kinds are listed by name. vLLM would match a fused FP8 matrix with the class Linear first.
        kinds = {ONE_EXPERT.sub("", module): kind for module, kind in sorted(module_kinds.items())}
        targets = {kind: [name for name in kinds if kinds[name] == kind] for kind in (NVFP4, FP8)}
    if nvfp4.dialect == COMPRESSED_TENSORS:
        return _declare_compressed_tensors(nvfp4, targets), None
    return _declare_modelopt(nvfp4, targets, producer)


def _declare_modelopt(
    nvfp4: Nvfp4, targets: dict[str, list[str]], producer: dict[str, str]
) -> tuple[Section, Section]:
    groups = {}
    for index, (kind, names) in enumerate(targets.items()):
        arguments = {"dynamic": False} | (FP4_ARGUMENTS if kind == NVFP4 else FP8_ARGUMENTS)
        activations = {"input_activations": arguments} if kind == FP8 or nvfp4.has_input_scales else {}
        groups[f"group_{index}"] = activations | {"weights": arguments, "targets": names}
    common: Section = {"quant_algo": nvfp4.algorithm, "group_size": BLOCK}
    if FP8 in targets:
        layers = dict.fromkeys(targets[NVFP4], common) | {name: {"quant_algo": FP8} for name in targets[FP8]}
        common = {"quant_algo": MIXED_PRECISION, "quantized_layers": layers}
    quantization_config = common | {
        "config_groups": groups,
        "ignore": list(nvfp4.excludes),
        "producer": producer,
        "quant_method": MODELOPT,
    }
    section = common | {"kv_cache_quant_algo": None, "exclude_modules": list(nvfp4.excludes)}
    return quantization_config, {"producer": producer, "quantization": section}


def _declare_compressed_tensors(nvfp4: Nvfp4, targets: dict[str, list[str]]) -> Section:
    fp4_arguments = FP4_ARGUMENTS | {
        "strategy": "tensor_group",
        "symmetric": True,
        "scale_dtype": "torch.float8_e4m3fn",
    }
    groups: Section = {
        "group_0": {
            "format": PACKED_NVFP4,
            "targets": _with_experts_inside(targets[NVFP4]),
            "weights": fp4_arguments | {"dynamic": False},
            "input_activations": fp4_arguments | {"dynamic": "local"} if nvfp4.has_input_scales else None,
        }
    }
    if FP8 in targets:
        fp8_arguments = FP8_ARGUMENTS | {"strategy": "tensor", "symmetric": True, "dynamic": False}
        groups["group_1"] = {
            "format": PACKED_FP8[0],
            "targets": _with_experts_inside(targets[FP8]),
            "weights": fp8_arguments,
            "input_activations": fp8_arguments,
        }
    return {
        "quant_method": COMPRESSED_TENSORS,
        "format": "mixed-precision" if FP8 in targets else PACKED_NVFP4,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": list(nvfp4.excludes),
    }


def _with_experts_inside(names: list[str]) -> list[str]:
    """Name experts by a pattern, since a name in compressed-tensors does not cover what is inside it."""
    return [rf"re:{re.escape(name)}\.\d+\.\w+$" if name.endswith(EXPERTS) else name for name in names]
