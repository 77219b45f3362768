"""Reads and writes the sections in which a checkpoint's configuration declares its quantization."""

import re
from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, BaseModel, Field

from nibbleflow.errors import UnsupportedError
from nibbleflow.formats.quantization import (
    BLOCK,
    COMPRESSED_TENSORS,
    MODELOPT,
    W4A4,
    W4A16,
    Awq,
    Nvfp4,
    Quantization,
)

SUPPORTED_FORMATS = (
    "nibbleflow reads 16-bit, NVFP4 (ModelOpt's or compressed-tensors') and 4-bit AWQ checkpoints."
)
PACKED_NVFP4 = "nvfp4-pack-quantized"
FP4_ARGUMENTS = {"num_bits": 4, "type": "float", "group_size": BLOCK}


class _Scheme(BaseModel):
    """One entry of compressed-tensors' `config_groups`."""

    targets: list[str]
    format: str | None = None
    weights: dict[str, Any] | None = None
    input_activations: dict[str, Any] | None = None


class _CompressedTensors(BaseModel):
    """The `quantization_config` that compressed-tensors writes."""

    format: str | None = None
    config_groups: dict[str, _Scheme] = {}
    ignore: list[str] | None = None
    transform_config: dict[str, Any] | None = None
    sparsity_config: dict[str, Any] | None = None


class _Awq(BaseModel):
    """The `quantization_config` that AWQ's quantizers write."""

    bits: int = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    version: str = Field("gemm", validation_alias=AliasChoices("version", "format"))
    zero_point: bool = True
    modules_to_not_convert: list[str] | None = None


def read_quantization(config: dict[str, Any], hf_quant_config: dict[str, Any] | None) -> Quantization | None:
    """Read the quantization that config.json, hf_quant_config.json or both declare. None means 16-bit."""
    sections = [config.get("quantization_config")]
    if hf_quant_config:
        sections.append(hf_quant_config.get("quantization", hf_quant_config))
    declared = [_read_section(section) for section in sections if section]
    if not declared:
        return None
    algorithms = {entry.algorithm for entry in declared}
    if len(algorithms) > 1:
        raise ValueError(f"it and hf_quant_config.json disagree: {' and '.join(sorted(algorithms))}")
    excludes = sorted({exclude for entry in declared for exclude in entry.excludes})
    merged = replace(declared[0], excludes=tuple(excludes))
    try:
        merged.excludes_module("")  # compiles the patterns
    except re.error as error:
        raise ValueError(f"a module's pattern is not valid ({error.msg})") from None
    return merged


def _read_section(section: Any) -> Quantization:
    if not isinstance(section, dict):
        raise ValueError("the quantization section is not an object")
    method = str(section.get("quant_method", MODELOPT)).lower()
    if method.startswith(MODELOPT):
        return _read_modelopt(section)
    if method == COMPRESSED_TENSORS:
        return _read_compressed_tensors(_CompressedTensors.model_validate(section))
    if method == "awq":
        return _read_awq(_Awq.model_validate(section))
    raise _unsupported(f"Quantization format {method}")


def _read_modelopt(section: dict[str, Any]) -> Nvfp4:
    algorithm = str(section.get("quant_algo")).upper()
    if algorithm not in (W4A4, W4A16):
        raise _unsupported(f"ModelOpt quantization {algorithm}")
    group_size = section.get("group_size") or BLOCK
    if group_size != BLOCK:
        raise UnsupportedError(f"NVFP4 with group_size {group_size} is not supported; it must be {BLOCK}.")
    excludes = section.get("exclude_modules") or section.get("ignore") or []
    if not isinstance(excludes, list) or not all(isinstance(entry, str) for entry in excludes):
        raise ValueError("the excluded modules are not a list of names")
    return Nvfp4(algorithm, tuple(excludes))


def _read_compressed_tensors(config: _CompressedTensors) -> Nvfp4:
    def is_nvfp4(arguments: dict[str, Any] | None) -> bool:
        return arguments is not None and all(
            arguments.get(key) == value for key, value in FP4_ARGUMENTS.items()
        )

    schemes = list(config.config_groups.values())
    formats = {scheme.format or config.format for scheme in schemes} if schemes else {None}
    if other_formats := formats - {PACKED_NVFP4}:
        raise _unsupported(f"compressed-tensors format {', '.join(sorted(map(str, other_formats)))}")
    if not all(is_nvfp4(scheme.weights) for scheme in schemes):
        raise _unsupported(f"compressed-tensors with weights other than 4-bit floats in groups of {BLOCK}")
    if config.transform_config:  # the weights would be read as if they had not been rotated
        raise _unsupported("compressed-tensors with a transform_config")
    if (config.sparsity_config or {}).get("format", "dense") != "dense":
        raise _unsupported("compressed-tensors with sparse storage")
    targets = tuple(target for scheme in schemes for target in scheme.targets)
    algorithm = W4A4 if all(is_nvfp4(scheme.input_activations) for scheme in schemes) else W4A16
    only_targets = None if "Linear" in targets else targets
    return Nvfp4(algorithm, tuple(config.ignore or ()), COMPRESSED_TENSORS, only_targets)


def _read_awq(config: _Awq) -> Awq:
    unsupported_features = {
        f"{config.bits} bits": config.bits != 4,
        f"version {config.version}": config.version.lower() != "gemm",
        f"group_size {config.group_size}": config.group_size < 1,
        "no zero point": not config.zero_point,
    }
    if used := [feature for feature, is_used in unsupported_features.items() if is_used]:
        raise _unsupported(f"AWQ with {' and '.join(used)}")
    # An entry is any run of whole pieces of a name: `mlp.gate` is a router, and never `mlp.gate_proj`.
    unconverted = [re.escape(entry.strip(".")) for entry in config.modules_to_not_convert or ()]
    excludes = tuple(rf"re:(.*\.)?{entry}(\.|$)" for entry in unconverted)
    return Awq("AWQ", excludes, config.group_size)


def _unsupported(feature: str) -> UnsupportedError:
    return UnsupportedError(f"{feature} is not supported. {SUPPORTED_FORMATS}")


def declare(quantization: Nvfp4, producer: dict[str, str]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Return config.json's `quantization_config`, and hf_quant_config.json if the dialect has one."""
    if quantization.dialect == COMPRESSED_TENSORS:
        return _declare_compressed_tensors(quantization), None
    fp4_arguments = {"dynamic": False} | FP4_ARGUMENTS
    scheme: dict[str, Any] = {}
    if quantization.has_input_scales:
        scheme["input_activations"] = fp4_arguments
    scheme["weights"] = fp4_arguments
    scheme["targets"] = ["Linear"]
    common = {"quant_algo": quantization.algorithm, "group_size": BLOCK}
    quantization_config = common | {
        "config_groups": {"group_0": scheme},
        "ignore": list(quantization.excludes),
        "producer": producer,
        "quant_method": MODELOPT,
    }
    section = common | {"kv_cache_quant_algo": None, "exclude_modules": list(quantization.excludes)}
    return quantization_config, {"producer": producer, "quantization": section}


def _declare_compressed_tensors(quantization: Nvfp4) -> dict[str, Any]:
    fp4_arguments = FP4_ARGUMENTS | {
        "strategy": "tensor_group",
        "symmetric": True,
        "scale_dtype": "torch.float8_e4m3fn",
    }
    scheme = {
        "format": PACKED_NVFP4,
        "targets": ["Linear"],
        "weights": fp4_arguments | {"dynamic": False},
        "input_activations": fp4_arguments | {"dynamic": "local"} if quantization.has_input_scales else None,
    }
    return {
        "quant_method": COMPRESSED_TENSORS,
        "format": PACKED_NVFP4,
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": list(quantization.excludes),
    }
