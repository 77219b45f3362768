"""What a user chooses about quantizing. Checking it imports nothing heavy."""

import re
from dataclasses import dataclass

from nibbleflow.errors import UsageError
from nibbleflow.formats.quantization import TENSOR_NAMES
from nibbleflow.settings import DEFAULT_FORMAT

STREAMING = ("max", "search", "gptq")
MODELOPT = re.compile(r"modelopt:(\w*NVFP4\w*|nvfp4[\w-]*)")


@dataclass(frozen=True)
class Recipe:
    name: str
    exclude: tuple[str, ...] = ()
    weight_only: bool = False
    format: str = DEFAULT_FORMAT

    def __post_init__(self) -> None:
        if self.name not in STREAMING and not self.modelopt_config:
            raise UsageError(
                f"Unknown recipe {self.name!r}. Use {', '.join(STREAMING)}, or modelopt:CONFIG with one of "
                "ModelOpt's NVFP4 configurations, such as modelopt:NVFP4_DEFAULT_CFG."
            )
        if self.modelopt_config and (self.exclude or self.weight_only):
            raise UsageError(
                f"--exclude and --weight-only are for the recipes {', '.join(STREAMING)}. "
                "ModelOpt's weight-only recipe is modelopt:W4A16_NVFP4_CFG."
            )
        if self.format not in TENSOR_NAMES:
            raise UsageError(f"Unknown format {self.format!r}. Use {' or '.join(TENSOR_NAMES)}.")
        if self.modelopt_config and self.format != DEFAULT_FORMAT:
            raise UsageError(f"--format {self.format} is for the recipes {', '.join(STREAMING)}.")
        for pattern in self.exclude:
            try:
                re.compile(pattern[3:] if pattern.startswith("re:") else "")
            except re.error as error:
                raise UsageError(
                    f"--exclude {pattern!r} is not a regular expression ({error.msg})."
                ) from None

    @property
    def modelopt_config(self) -> str | None:
        return match[1] if (match := MODELOPT.fullmatch(self.name)) else None
