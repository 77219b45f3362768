"""How a checkpoint's configuration declares its quantization."""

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

SUPPORTED = "nibbleflow reads 16-bit, NVFP4 (ModelOpt's or compressed-tensors') and 4-bit AWQ checkpoints."
PACKED_NVFP4 = "nvfp4-pack-quantized"
FOUR_BITS = {"num_bits": 4, "type": "float", "group_size": BLOCK}


class _Scheme(BaseModel):
    targets: list[str]
    format: str | None = None
    weights: dict[str, Any] | None = None
    input_activations: dict[str, Any] | None = None


class _CompressedTensors(BaseModel):
    format: str | None = None
    config_groups: dict[str, _Scheme] = {}
    ignore: list[str] | None = None
    transform_config: dict[str, Any] | None = None
    sparsity_config: dict[str, Any] | None = None


class _Awq(BaseModel):
    bits: int = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    version: str = Field("gemm", validation_alias=AliasChoices("version", "format"))
    zero_point: bool = True
    modules_to_not_convert: list[str] | None = None


def read_quantization(config: dict[str, Any], sidecar: dict[str, Any] | None) -> Quantization | None:
    """From config.json and hf_quant_config.json, either of which may declare it. None means 16-bit."""
    sections = [config.get("quantization_config"), sidecar and sidecar.get("quantization", sidecar)]
    declared = [_read_section(section) for section in sections if section]
    if not declared:
        return None
    if len(algorithms := {entry.algorithm for entry in declared}) > 1:
        raise ValueError(f"it and hf_quant_config.json disagree: {' and '.join(sorted(algorithms))}")
    excludes = sorted({exclude for entry in declared for exclude in entry.excludes})
    merged = replace(declared[0], excludes=tuple(excludes))
    try:
        merged.excludes_module("")
    except re.error as error:
        raise ValueError(f"a module's pattern is not valid ({error.msg})") from None
    return merged


def _read_section(section: Any) -> Quantization:
    if not isinstance(section, dict):
        raise ValueError("the quantization section is not an object")
    method = str(section.get("quant_method", MODELOPT)).lower()
    if method.startswith(MODELOPT):
        return _modelopt(section)
    if method == COMPRESSED_TENSORS:
        return _compressed_tensors(_CompressedTensors.model_validate(section))
    if method == "awq":
        return _awq(_Awq.model_validate(section))
    raise _unsupported(f"Quantization format {method}")


def _modelopt(section: dict[str, Any]) -> Nvfp4:
    if (algorithm := str(section.get("quant_algo")).upper()) not in (W4A4, W4A16):
        raise _unsupported(f"ModelOpt quantization {algorithm}")
    if (group := section.get("group_size") or BLOCK) != BLOCK:
        raise UnsupportedError(f"NVFP4 with group_size {group} is not supported; it must be {BLOCK}.")
    excludes = section.get("exclude_modules") or section.get("ignore") or []
    if not isinstance(excludes, list) or not all(isinstance(entry, str) for entry in excludes):
        raise ValueError("the excluded modules are not a list of names")
    return Nvfp4(algorithm, tuple(excludes))


def _compressed_tensors(read: _CompressedTensors) -> Nvfp4:
    def is_nvfp4(arguments: dict[str, Any] | None) -> bool:
        return arguments is not None and all(arguments.get(key) == value for key, value in FOUR_BITS.items())

    schemes = list(read.config_groups.values())
    if others := {scheme.format or read.format for scheme in schemes} - {PACKED_NVFP4} if schemes else {None}:
        raise _unsupported(f"compressed-tensors format {', '.join(sorted(map(str, others)))}")
    if not all(is_nvfp4(scheme.weights) for scheme in schemes):
        raise _unsupported(f"compressed-tensors with weights other than 4-bit floats in groups of {BLOCK}")
    if read.transform_config:  # the weights would be read as if they had not been rotated
        raise _unsupported("compressed-tensors with a transform_config")
    if (read.sparsity_config or {}).get("format", "dense") != "dense":
        raise _unsupported("compressed-tensors with sparse storage")
    targets = tuple(target for scheme in schemes for target in scheme.targets)
    algorithm = W4A4 if all(is_nvfp4(scheme.input_activations) for scheme in schemes) else W4A16
    return Nvfp4(
        algorithm, tuple(read.ignore or ()), COMPRESSED_TENSORS, None if "Linear" in targets else targets
    )


def _awq(read: _Awq) -> Awq:
    lacking = {
        f"{read.bits} bits": read.bits != 4,
        f"version {read.version}": read.version.lower() != "gemm",
        f"group_size {read.group_size}": read.group_size < 1,
        "no zero point": not read.zero_point,
    }
    if used := [feature for feature, is_used in lacking.items() if is_used]:
        raise _unsupported(f"AWQ with {' and '.join(used)}")
    # An entry is any run of whole pieces of a name: `mlp.gate` is a router, and never `mlp.gate_proj`.
    kept = (re.escape(entry.strip(".")) for entry in read.modules_to_not_convert or ())
    return Awq("AWQ", tuple(rf"re:(.*\.)?{entry}(\.|$)" for entry in kept), read.group_size)


def _unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} is not supported. {SUPPORTED}")


def declare(quantization: Nvfp4, producer: dict[str, str]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The `quantization_config` of config.json, and hf_quant_config.json if the dialect has one."""
    if quantization.dialect == COMPRESSED_TENSORS:
        return _declare_compressed_tensors(quantization), None
    four_bits = {"dynamic": False} | FOUR_BITS
    activations = {"input_activations": four_bits} if quantization.has_input_scales else {}
    common = {"quant_algo": quantization.algorithm, "group_size": BLOCK}
    inline = common | {
        "config_groups": {"group_0": activations | {"weights": four_bits, "targets": ["Linear"]}},
        "ignore": list(quantization.excludes),
        "producer": producer,
        "quant_method": MODELOPT,
    }
    section = common | {"kv_cache_quant_algo": None, "exclude_modules": list(quantization.excludes)}
    return inline, {"producer": producer, "quantization": section}


def _declare_compressed_tensors(quantization: Nvfp4) -> dict[str, Any]:
    four_bits = FOUR_BITS | {
        "strategy": "tensor_group",
        "symmetric": True,
        "scale_dtype": "torch.float8_e4m3fn",
    }
    scheme = {
        "format": PACKED_NVFP4,
        "targets": ["Linear"],
        "weights": four_bits | {"dynamic": False},
        "input_activations": four_bits | {"dynamic": "local"} if quantization.has_input_scales else None,
    }
    return {
        "quant_method": COMPRESSED_TENSORS,
        "format": PACKED_NVFP4,
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": list(quantization.excludes),
    }
