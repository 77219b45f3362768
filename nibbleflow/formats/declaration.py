"""Reads the sections in which a checkpoint's configuration declares its quantization."""

import re
from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, PositiveInt

from nibbleflow.errors import UnsupportedError
from nibbleflow.formats.quantization import (
    AWQ,
    BLOCK,
    COMPRESSED_TENSORS,
    FP8,
    MIXED_PRECISION,
    MODELOPT,
    MXFP4,
    NVFP4,
    W4A4,
    W4A16,
    Awq,
    Declaration,
    Fp8,
    Nvfp4,
    PerModule,
    Quantization,
)

SUPPORTED_FORMATS = (
    "nibbleflow reads 16-bit, NVFP4, FP8, MXFP4 and 4-bit AWQ checkpoints, and mixtures of NVFP4 and FP8."
)
PACKED_NVFP4 = "nvfp4-pack-quantized"
PACKED_FP8 = ("float-quantized", "naive-quantized")
MODELOPT_KINDS = {W4A4: NVFP4, W4A16: NVFP4, "FP8": FP8, "FP8_PER_CHANNEL_PER_TOKEN": FP8, "FP8_PB_WO": FP8}
MODELOPT_FP8_FORMATS = {
    "FP8": Fp8(FP8, ()),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8(FP8, (), is_scaled_by_row=True, has_static_inputs=False),
}
FP8_ARGUMENTS = {"num_bits": 8, "type": "float"}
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


class _Fp8(BaseModel):
    """The `quantization_config` of DeepSeek's and Qwen's FP8 checkpoints."""

    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None


class _ModelOptLayer(BaseModel):
    """One entry of ModelOpt's `quantized_layers`."""

    quant_algo: str
    group_size: int | None = None


class _ModelOpt(_Fp8):
    """The section that ModelOpt writes into either file."""

    quant_algo: str | None = None
    group_size: int | None = None
    quantized_layers: dict[str, _ModelOptLayer] = {}


def read_quantization(config: dict[str, Any], hf_quant_config: dict[str, Any] | None) -> Declaration | None:
    """Read the quantization that config.json, hf_quant_config.json or both declare. None means 16-bit."""
    text_config = config.get("text_config")
    within_text = text_config.get("quantization_config") if isinstance(text_config, dict) else None
    sections = [config.get("quantization_config") or within_text]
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
        merged.kind_of("")  # compiles the patterns
    except re.error as error:
        raise ValueError(f"a module's pattern is not valid ({error.msg})") from None
    return merged


def _read_section(section: Any) -> Declaration:
    if not isinstance(section, dict):
        raise ValueError("the quantization section is not an object")
    method = str(section.get("quant_method", MODELOPT)).lower()
    # An export of an FP8 source may keep that method's name, with ModelOpt's keys beside it.
    if method.startswith(MODELOPT) or (method == "fp8" and "quant_algo" in section):
        return _read_modelopt(section)
    if method == COMPRESSED_TENSORS:
        return _read_compressed_tensors(_CompressedTensors.model_validate(section))
    if method == "awq":
        return _read_awq(_Awq.model_validate(section))
    if method in ("fp8", "fbgemm_fp8"):
        return PerModule(
            FP8, (), ((FP8, None),), _Fp8.model_validate(section).weight_block_size, is_exact=False
        )
    if method == "mxfp4":
        return PerModule(MXFP4, (), ((MXFP4, None),), is_exact=False)
    raise _unsupported(f"Quantization format {method}")


def _read_modelopt(section: dict[str, Any]) -> Declaration:
    config = _ModelOpt.model_validate(section)
    excludes = section.get("exclude_modules") or section.get("ignore") or []
    if not isinstance(excludes, list) or not all(isinstance(entry, str) for entry in excludes):
        raise ValueError("the excluded modules are not a list of names")
    algorithm = str(config.quant_algo).upper()
    if algorithm == MIXED_PRECISION:
        return _read_mixed_precision(config)
    if _modelopt_kind(algorithm, config.group_size) == FP8:
        return PerModule(FP8, tuple(excludes), ((FP8, None),))
    return Nvfp4(algorithm, tuple(excludes))


def _read_mixed_precision(config: _ModelOpt) -> PerModule:
    """Trust `quantized_layers` alone: a module that it leaves out is not quantized by ModelOpt."""
    if not config.quantized_layers:
        raise ValueError(f"{MIXED_PRECISION} is declared without quantized_layers")
    modules: dict[str, list[str]] = {NVFP4: [], FP8: []}
    for module, layer in config.quantized_layers.items():
        modules[_modelopt_kind(layer.quant_algo.upper(), layer.group_size)].append(module)
    algorithms = {layer.quant_algo.upper() for layer in config.quantized_layers.values()}
    nvfp4_formats = [Nvfp4(algorithm, ()) for algorithm in (W4A4, W4A16) if algorithm in algorithms]
    fp8_formats = [MODELOPT_FP8_FORMATS.get(name) for name in algorithms - {W4A4, W4A16}]
    return PerModule(
        MIXED_PRECISION,
        (),
        tuple((kind, tuple(names)) for kind, names in modules.items()),
        config.weight_block_size,
        has_4_bit_activations=W4A4 in algorithms,
        formats=_built_in_formats(nvfp4_formats, fp8_formats),
    )


def _built_in_formats(nvfp4_formats: list[Nvfp4], fp8_formats: list[Fp8 | None]) -> tuple[Quantization, ...]:
    """Return a mixture's formats if it has one of NVFP4, and at most one of FP8 that is not by block."""
    if len(set(nvfp4_formats)) != 1 or len(set(fp8_formats)) > 1 or None in fp8_formats:
        return ()
    return nvfp4_formats[0], *filter(None, fp8_formats[:1])


def _modelopt_kind(algorithm: str, group_size: int | None) -> str:
    if algorithm not in MODELOPT_KINDS:
        raise _unsupported(f"ModelOpt quantization {algorithm}")
    if MODELOPT_KINDS[algorithm] == NVFP4 and (group_size or BLOCK) != BLOCK:
        raise UnsupportedError(f"NVFP4 with group_size {group_size} is not supported; it must be {BLOCK}.")
    return MODELOPT_KINDS[algorithm]


def _read_compressed_tensors(config: _CompressedTensors) -> Declaration:
    schemes = list(config.config_groups.values())
    formats = {scheme.format or config.format for scheme in schemes} if schemes else {None}
    if other_formats := formats - {PACKED_NVFP4, *PACKED_FP8}:
        raise _unsupported(f"compressed-tensors format {', '.join(sorted(map(str, other_formats)))}")
    kinds = [NVFP4 if (scheme.format or config.format) == PACKED_NVFP4 else FP8 for scheme in schemes]
    for scheme, kind in zip(schemes, kinds, strict=True):
        if not _has_arguments(scheme.weights, FP4_ARGUMENTS if kind == NVFP4 else FP8_ARGUMENTS):
            raise _unsupported(
                f"compressed-tensors with weights other than FP8, or 4-bit floats in groups of {BLOCK}"
            )
    if config.transform_config:  # the weights would be read as if they had not been rotated
        raise _unsupported("compressed-tensors with a transform_config")
    if (config.sparsity_config or {}).get("format", "dense") != "dense":
        raise _unsupported("compressed-tensors with sparse storage")
    excludes = tuple(config.ignore or ())
    is_w4a4 = [_has_arguments(scheme.input_activations, FP4_ARGUMENTS) for scheme in schemes]
    if FP8 not in kinds:
        targets = tuple(target for scheme in schemes for target in scheme.targets)
        only_targets = None if "Linear" in targets else targets
        return Nvfp4(W4A4 if all(is_w4a4) else W4A16, excludes, COMPRESSED_TENSORS, only_targets)
    blocks = [(scheme.weights or {}).get("block_structure") for scheme in schemes]
    nvfp4_formats = [
        Nvfp4(W4A4 if has_4_bit_inputs else W4A16, (), COMPRESSED_TENSORS)
        for has_4_bit_inputs, kind in zip(is_w4a4, kinds, strict=True)
        if kind == NVFP4
    ]
    fp8_formats = [_fp8_format(scheme) for scheme, kind in zip(schemes, kinds, strict=True) if kind == FP8]
    return PerModule(
        MIXED_PRECISION if NVFP4 in kinds else FP8,
        excludes,
        tuple(
            (kind, None if "Linear" in scheme.targets else tuple(scheme.targets))
            for scheme, kind in zip(schemes, kinds, strict=True)
        ),
        _Fp8(weight_block_size=next(filter(None, blocks), None)).weight_block_size,
        has_4_bit_activations=any(is_w4a4),
        formats=_built_in_formats(nvfp4_formats, fp8_formats),
    )


def _fp8_format(scheme: _Scheme) -> Fp8 | None:
    """Describe a scheme of FP8 weights, unless they are scaled by block or by group."""
    strategy = (scheme.weights or {}).get("strategy") or "tensor"
    if strategy not in ("tensor", "channel"):
        return None
    has_static_inputs = scheme.input_activations is not None and not scheme.input_activations.get("dynamic")
    return Fp8(FP8, (), COMPRESSED_TENSORS, strategy == "channel", has_static_inputs)


def _has_arguments(arguments: dict[str, Any] | None, expected: dict[str, Any]) -> bool:
    return arguments is not None and all(arguments.get(key) == value for key, value in expected.items())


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
    return Awq(AWQ, excludes, config.group_size)


def _unsupported(feature: str) -> UnsupportedError:
    return UnsupportedError(f"{feature} is not supported. {SUPPORTED_FORMATS}")
