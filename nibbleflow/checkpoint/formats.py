"""How a checkpoint declares its quantization."""

import fnmatch
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nibbleflow.errors import UnsupportedError

BLOCK = 16  # weights that share one FP8 scale
W4A4, W4A16 = "NVFP4", "W4A16_NVFP4"
PACKED_SUFFIXES = ("weight", "weight_scale", "weight_scale_2")  # codes, block scales, global scale
INPUT_SCALE = "input_scale"
SUPPORTED = "nibbleflow reads 16-bit and ModelOpt NVFP4 checkpoints."


@dataclass(frozen=True)
class Nvfp4:
    algorithm: str
    excludes: tuple[str, ...]

    @property
    def has_input_scales(self) -> bool:
        return self.algorithm == W4A4

    @cached_property
    def _excluded(self) -> re.Pattern[str]:
        return re.compile("|".join(f"(?:{_as_regex(entry)})" for entry in self.excludes) or "(?!)")

    def excludes_module(self, module: str) -> bool:
        return self._excluded.match(module) is not None


def _as_regex(exclude: str) -> str:
    if exclude.startswith("re:"):
        return exclude.removeprefix("re:")
    # A name also covers the modules inside it, but `layers.1` must not cover `layers.10`.
    return f"{fnmatch.translate(exclude)}|{fnmatch.translate(exclude + '.*')}"


def read_quantization(config: dict[str, Any], sidecar: dict[str, Any] | None) -> Nvfp4 | None:
    """From config.json and hf_quant_config.json, either of which may declare it. None means 16-bit."""
    sections = [config.get("quantization_config"), sidecar and sidecar.get("quantization", sidecar)]
    declared = [_read_section(section) for section in sections if section]
    if not declared:
        return None
    if len(algorithms := {entry.algorithm for entry in declared}) > 1:
        raise ValueError(f"it and hf_quant_config.json disagree: {' and '.join(sorted(algorithms))}")
    excludes = sorted({exclude for entry in declared for exclude in entry.excludes})
    merged = Nvfp4(declared[0].algorithm, tuple(excludes))
    try:
        merged.excludes_module("")
    except re.error as error:
        raise ValueError(f"an excluded module is not a valid pattern ({error.msg})") from None
    return merged


def _read_section(section: Any) -> Nvfp4:
    if not isinstance(section, dict):
        raise ValueError("the quantization section is not an object")
    method, algorithm = str(section.get("quant_method", "modelopt")), str(section.get("quant_algo")).upper()
    if not method.startswith("modelopt"):
        detail = f" ({section['format']})" if "format" in section else ""
        raise UnsupportedError(f"Quantization format {method}{detail} is not supported. {SUPPORTED}")
    if algorithm not in (W4A4, W4A16):
        raise UnsupportedError(f"ModelOpt quantization {algorithm} is not supported. {SUPPORTED}")
    if (group := section.get("group_size") or BLOCK) != BLOCK:
        raise UnsupportedError(f"NVFP4 with group_size {group} is not supported; it must be {BLOCK}.")
    excludes = section.get("exclude_modules") or section.get("ignore") or []
    if not isinstance(excludes, list) or not all(isinstance(entry, str) for entry in excludes):
        raise ValueError("the excluded modules are not a list of names")
    return Nvfp4(algorithm, tuple(excludes))


def declare(quantization: Nvfp4, producer: dict[str, str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `quantization_config` of config.json, and hf_quant_config.json, as ModelOpt spells them."""
    four_bits = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": BLOCK}
    activations = {"input_activations": four_bits} if quantization.has_input_scales else {}
    common = {"quant_algo": quantization.algorithm, "group_size": BLOCK}
    inline = common | {
        "config_groups": {"group_0": activations | {"weights": four_bits, "targets": ["Linear"]}},
        "ignore": list(quantization.excludes),
        "producer": producer,
        "quant_method": "modelopt",
    }
    section = common | {"kv_cache_quant_algo": None, "exclude_modules": list(quantization.excludes)}
    return inline, {"producer": producer, "quantization": section}
