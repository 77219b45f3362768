"""The quantized formats: which modules a checkpoint holds in them, and as which tensors."""

import fnmatch
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from nibbleflow.errors import UsageError

BLOCK = 16  # weights that share one FP8 scale
W4A4 = "NVFP4"
W4A16 = "W4A16_NVFP4"
MIXED_PRECISION = "MIXED_PRECISION"
# The kinds of quantized weight.
NVFP4 = "NVFP4"
FP8 = "FP8"
MXFP4 = "MXFP4"
AWQ = "AWQ"
MODELOPT = "modelopt"
COMPRESSED_TENSORS = "compressed-tensors"
FLOATS = ("BF16", "F16", "F32")
INPUT_SCALE = "input_scale"
AWQ_WORD = 8  # codes in an int32


class TensorSpec(NamedTuple):
    """The dtypes that a stored tensor may have, and its shape."""

    dtypes: tuple[str, ...]
    shape: tuple[int, ...]


class TensorNames(NamedTuple):
    """The suffixes of an NVFP4 module's tensors."""

    codes: str
    block_scales: str
    global_scale: str
    input_scale: str
    reciprocal: bool  # whether the last two are stored as one over the scale

    @property
    def weight_suffixes(self) -> tuple[str, ...]:
        return self.codes, self.block_scales, self.global_scale

    @property
    def scale_suffixes(self) -> tuple[str, ...]:
        return self.block_scales, self.global_scale, self.input_scale


TENSOR_NAMES = {
    MODELOPT: TensorNames("weight", "weight_scale", "weight_scale_2", INPUT_SCALE, False),
    COMPRESSED_TENSORS: TensorNames(
        "weight_packed", "weight_scale", "weight_global_scale", "input_global_scale", True
    ),
}


@dataclass(frozen=True)
class Declaration(ABC):
    """What a configuration says about the format of each module."""

    algorithm: str
    excludes: tuple[str, ...]  # patterns of the modules that stay in 16 bits

    @property
    def has_input_scales(self) -> bool:
        """Whether there are scales for 4-bit activations."""
        return self.algorithm == W4A4

    @property
    @abstractmethod
    def kinds(self) -> frozenset[str]:
        """The kinds of quantized weight that the checkpoint may hold."""

    @property
    def lists_modules(self) -> bool:
        """Whether it names exactly the modules that are quantized. Some writers leave that to the tensors."""
        return True

    @property
    def fp8_block(self) -> tuple[int, int] | None:
        """The rows and columns of an FP8 weight that share a scale, if it is scaled by block."""
        return None

    @property
    @abstractmethod
    def module_formats(self) -> "tuple[Quantization, ...]":
        """The format of each kind of weight, or none if the built-in engine cannot hold them all."""

    def kind_of(self, module: str) -> str | None:
        """Return the kind of weight that a linear module is declared to have, or None for 16 bits."""
        return None if self.excludes_module(module) else min(self.kinds)

    def format_of(self, module: str) -> "Quantization | None":
        """Return the format that a linear module is declared to have, or None for 16 bits."""
        kind = self.kind_of(module)
        return next((entry for entry in self.module_formats if entry.kind == kind), None)

    def format_under(self, spellings: list[str]) -> "Quantization | None":
        """Return the format of a module that may be declared, or excluded, under any of several names."""
        if len(spellings) > 1 and any(map(self._excluded.match, spellings)):
            return None
        return next(filter(None, map(self.format_of, spellings)), None)

    def excludes_module(self, module: str) -> bool:
        """Return whether the named module stays in 16 bits."""
        return self._excluded.match(module) is not None

    @cached_property
    def _excluded(self) -> re.Pattern[str]:
        return _compile_patterns(self.excludes)


@dataclass(frozen=True)
class PerModule(Declaration):
    """FP8, MXFP4 or a mixture of formats. The built-in engine reads some mixtures of NVFP4 and FP8."""

    # A kind, and the patterns of the modules that have it. None stands for all that no other rule names.
    rules: tuple[tuple[str, tuple[str, ...] | None], ...]
    block: tuple[int, int] | None = None
    is_exact: bool = True
    has_4_bit_activations: bool = False
    formats: "tuple[Quantization, ...]" = ()

    @property
    def module_formats(self) -> "tuple[Quantization, ...]":
        return self.formats

    @property
    def has_input_scales(self) -> bool:
        return self.has_4_bit_activations

    @property
    def kinds(self) -> frozenset[str]:
        return frozenset(kind for kind, _ in self.rules)

    @property
    def lists_modules(self) -> bool:
        return self.is_exact

    @property
    def fp8_block(self) -> tuple[int, int] | None:
        return self.block

    def kind_of(self, module: str) -> str | None:
        if self.excludes_module(module):
            return None
        # A list may name each of 50,000 experts, which is too many for one regular expression.
        pieces = module.split(".")
        enclosing = {".".join(pieces[:length]) for length in range(1, len(pieces) + 1)}
        for kind, names, pattern in self._matchers:
            if not names.isdisjoint(enclosing) or pattern.match(module):
                return kind
        return next((kind for kind, patterns in self.rules if patterns is None), None)

    @cached_property
    def _matchers(self) -> list[tuple[str, frozenset[str], re.Pattern[str]]]:
        matchers = []
        for kind, patterns in self.rules:
            wildcards = tuple(
                pattern for pattern in patterns or () if pattern.startswith("re:") or "*" in pattern
            )
            matchers.append((kind, frozenset(patterns or ()), _compile_patterns(wildcards)))
        return matchers


@dataclass(frozen=True)
class Quantization(Declaration):
    """One format for every module that is not excluded, which the built-in engine can hold."""

    kind: ClassVar[str]

    @property
    def kinds(self) -> frozenset[str]:
        return frozenset([self.kind])

    @property
    def module_formats(self) -> "tuple[Quantization, ...]":
        return (self,)

    def format_of(self, module: str) -> "Quantization | None":
        return None if self.excludes_module(module) else self

    @property
    @abstractmethod
    def suffixes(self) -> tuple[str, ...]:
        """The suffixes of the tensors that hold a module's weight, with the codes' first."""

    @abstractmethod
    def tensor_specs(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        """Return the dtypes and shape of each of a packed module's tensors, by suffix."""

    @abstractmethod
    def shape_error(self, rows: int, columns: int) -> str | None:
        """Say why the format cannot hold a weight of this shape, or return None if it can."""


@dataclass(frozen=True)
class Nvfp4(Quantization):
    """NVFP4, with activation scales (W4A4) or without (W4A16)."""

    dialect: str = MODELOPT  # whose tensor names and configuration it uses
    targets: tuple[str, ...] | None = None  # patterns of the only modules that are quantized; None is all
    kind = NVFP4

    @property
    def tensor_names(self) -> TensorNames:
        return TENSOR_NAMES[self.dialect]

    @property
    def suffixes(self) -> tuple[str, ...]:
        return self.tensor_names.weight_suffixes

    def tensor_specs(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        tensor_names = self.tensor_names
        scalar = TensorSpec(("F32",), (1,) if tensor_names.reciprocal else ())
        specs = {
            tensor_names.codes: TensorSpec(("U8",), (rows, columns // 2)),
            tensor_names.block_scales: TensorSpec(("F8_E4M3",), (rows, columns // BLOCK)),
            tensor_names.global_scale: scalar,
        }
        if self.has_input_scales:
            specs[tensor_names.input_scale] = scalar
        return specs

    def shape_error(self, rows: int, columns: int) -> str | None:
        return f"its width {columns} is not a multiple of {BLOCK}" if columns % BLOCK else None

    def excludes_module(self, module: str) -> bool:
        return super().excludes_module(module) or not self._targeted.match(module)

    @cached_property
    def _targeted(self) -> re.Pattern[str]:
        return re.compile("") if self.targets is None else _compile_patterns(self.targets)


@dataclass(frozen=True)
class Fp8(Quantization):
    """E4M3 weights with a scale for the tensor or for each row, as a mixed checkpoint has them."""

    dialect: str = MODELOPT
    is_scaled_by_row: bool = False
    has_static_inputs: bool = True  # whether activations have a stored scale, and not one for each token
    kind = FP8

    @property
    def has_input_scales(self) -> bool:
        return self.has_static_inputs

    @property
    def suffixes(self) -> tuple[str, ...]:
        return "weight", "weight_scale"

    def tensor_specs(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        extra_dim = (1,) if self.dialect == COMPRESSED_TENSORS else ()
        scalar = TensorSpec(("F32", "BF16", "F16"), extra_dim)
        specs = {
            "weight": TensorSpec(("F8_E4M3",), (rows, columns)),
            "weight_scale": scalar._replace(shape=(rows, *extra_dim)) if self.is_scaled_by_row else scalar,
        }
        if self.has_static_inputs:
            specs[INPUT_SCALE] = scalar
        return specs

    def shape_error(self, rows: int, columns: int) -> str | None:
        return None


@dataclass(frozen=True)
class Awq(Quantization):
    """AWQ's 4-bit integers, in its GEMM layout."""

    group: int  # inputs that share a scale and a zero point
    kind = AWQ

    @property
    def lists_modules(self) -> bool:
        return False

    @property
    def suffixes(self) -> tuple[str, ...]:
        return "qweight", "qzeros", "scales"

    def tensor_specs(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        return {
            "qweight": TensorSpec(("I32",), (columns, rows // AWQ_WORD)),
            "qzeros": TensorSpec(("I32",), (columns // self.group, rows // AWQ_WORD)),
            "scales": TensorSpec(FLOATS, (columns // self.group, rows)),
        }

    def shape_error(self, rows: int, columns: int) -> str | None:
        if rows % AWQ_WORD:
            return f"its {rows} outputs are not a multiple of {AWQ_WORD}"
        return f"its width {columns} is not a multiple of {self.group}" if columns % self.group else None


NVFP4_ONLINE = "nvfp4_online"  # the --quantization under which an engine rounds 16-bit weights itself
# The formats by the names that vLLM and SGLang take for --quantization.
QUANTIZATIONS: dict[str, tuple[str, ...]] = {  # with the kinds of weight that each may stand for
    **dict.fromkeys((MODELOPT, "modelopt_mixed", COMPRESSED_TENSORS), (NVFP4, FP8)),
    "modelopt_fp4": (NVFP4,),
    **dict.fromkeys(("awq", "awq_marlin", "moe_wna16"), (AWQ,)),
    **dict.fromkeys(("fp8", "modelopt_fp8"), (FP8,)),
    "mxfp4": (MXFP4,),
}


def check_exclusions(patterns: Iterable[str]) -> None:
    """Raise UsageError for a pattern of --exclude that cannot be compiled."""
    for pattern in patterns:
        try:
            re.compile(_as_regex(pattern))
        except re.error as error:
            raise UsageError(f"--exclude {pattern!r} is not a regular expression ({error.msg}).") from None


def _compile_patterns(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """Compile one expression that matches any pattern: a module's name, a glob, or `re:` and a regex."""
    return re.compile("|".join(f"(?:{_as_regex(entry)})" for entry in patterns) or "(?!)")


def _as_regex(pattern: str) -> str:
    if pattern.startswith("re:"):
        return pattern.removeprefix("re:")
    # A name also covers the modules inside it, but `layers.1` must not cover `layers.10`.
    return f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '.*')}"
