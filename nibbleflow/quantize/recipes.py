"""The names of recipes. Checking one imports nothing heavy."""

import re

from nibbleflow.errors import UsageError
from nibbleflow.settings import DEFAULT_RECIPE

MODELOPT = re.compile(r"modelopt:(\w*NVFP4\w*)")


def modelopt_config_name(recipe: str) -> str:
    if not (match := MODELOPT.fullmatch(recipe)):
        raise UsageError(
            f"Unknown recipe {recipe!r}. Use modelopt:CONFIG with one of ModelOpt's NVFP4 configurations, "
            f"such as {DEFAULT_RECIPE} or modelopt:W4A16_NVFP4_CFG."
        )
    return match[1]
