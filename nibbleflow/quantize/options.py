"""What a user chooses about quantizing. Checking it imports nothing heavy."""

import re
from dataclasses import dataclass

from nibbleflow.errors import UsageError
from nibbleflow.formats.quantization import (
    FP8,
    TENSOR_NAMES,
    W4A4,
    W4A16,
    Fp8,
    Nvfp4,
    Quantization,
    check_exclusions,
)
from nibbleflow.options.base import Options, option

STREAMING = ("max", "search", "gptq")
MODELOPT = re.compile(r"modelopt:(\w*NVFP4\w*|nvfp4[\w-]*)")
DEFAULT_SAMPLED_TOKENS = 65_536
FP8_SHARE_HELP = "Keep this share of the weights, such as 0.1, in 8 bits (FP8). The most sensitive go first."
RECIPE_HELP = (
    f"Round the weights by this method: {', '.join(STREAMING)} or modelopt:CONFIG. "
    "gptq takes longer than max and search, and loses less."
)


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions(Options):
    """How a model is quantized."""

    help_panel = "Quantization"

    recipe: str = option("gptq", RECIPE_HELP)
    calibration: str | None = option(
        None,
        "Run the model on this text to learn which weights matter. "
        "It is a text, JSONL or Parquet file, or hf://datasets/OWNER/NAME.",
        default_text="a built-in text",
    )
    calibration_tokens: int | None = option(
        None, "Use only this many tokens of the calibration text.", default_text="all", ge=1
    )
    sampled_tokens: int | None = option(
        None,
        "Also calibrate on this many tokens that the model writes itself. "
        "The whole model must then fit in memory.",
        default_text=f"{DEFAULT_SAMPLED_TOKENS:,} for gptq on a small model on a GPU, and otherwise 0",
        ge=0,
        le=1 << 20,
    )
    smoothing: bool = option(
        True,
        "Even out large and small activation channels before search or gptq rounds the weights. "
        "This helps where activations have 4 bits too.",
    )
    fp8_share: float = option(0.0, FP8_SHARE_HELP, ge=0, lt=1)
    exclude: list[str] | None = option(
        None,
        "Keep these modules in 16 bits. Give a name, a glob or re:PATTERN, and repeat the flag for more.",
    )
    weight_only: bool = option(
        False, "Leave out the activation scales, so that engines keep activations in 16 bits."
    )
    format: str = option(
        "modelopt", f"Write the checkpoint in this library's layout: {' or '.join(TENSOR_NAMES)}."
    )

    def recipe_named(self, name: str, fp8_share: float) -> "Recipe":
        """Combine a recipe's name with the options that every recipe takes."""
        return Recipe(
            name, tuple(self.exclude or ()), self.weight_only, self.format, self.smoothing, fp8_share
        )


@dataclass(frozen=True)
class Recipe:
    """All that decides a quantized checkpoint, apart from its source and the calibration text."""

    name: str
    exclude: tuple[str, ...] = ()
    weight_only: bool = False
    format: str = QuantizeOptions.format
    smoothing: bool = True
    fp8_share: float = 0

    def __post_init__(self) -> None:
        if self.name not in STREAMING and not self.modelopt_config:
            raise UsageError(
                f"Unknown recipe {self.name!r}. Use {', '.join(STREAMING)}, or modelopt:CONFIG with one of "
                "ModelOpt's NVFP4 configurations, such as modelopt:NVFP4_DEFAULT_CFG."
            )
        if self.modelopt_config and (self.exclude or self.weight_only or self.fp8_share):
            raise UsageError(
                f"--exclude, --fp8-share and --weight-only are for the recipes {', '.join(STREAMING)}. "
                "ModelOpt's weight-only recipe is modelopt:W4A16_NVFP4_CFG."
            )
        if self.format not in TENSOR_NAMES:
            raise UsageError(f"Unknown format {self.format!r}. Use {' or '.join(TENSOR_NAMES)}.")
        if self.modelopt_config and self.format != QuantizeOptions.format:
            raise UsageError(f"--format {self.format} is for the recipes {', '.join(STREAMING)}.")
        check_exclusions(self.exclude)

    @property
    def is_sequential(self) -> bool:
        """Whether each matrix is fitted, by its Hessian, to inputs that the quantized ones before it gave."""
        return self.name == "gptq"

    @property
    def smooths(self) -> bool:
        """Whether activations are smoothed. That helps only 4-bit ones, and max stays ModelOpt's recipe."""
        return self.smoothing and self.name in ("search", "gptq") and not self.weight_only

    @property
    def needs_calibration(self) -> bool:
        return bool(self.name != "max" or self.fp8_share or not self.weight_only)

    def module_format(self, kind: str) -> Quantization:
        """Return the format in which it writes a module of this kind."""
        if kind == FP8:
            return Fp8(FP8, (), self.format)
        return Nvfp4(W4A16 if self.weight_only else W4A4, (), self.format)

    @property
    def modelopt_config(self) -> str | None:
        return match[1] if (match := MODELOPT.fullmatch(self.name)) else None
