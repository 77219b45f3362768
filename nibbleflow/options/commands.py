"""Writes a set of options as the command line that gives them."""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from nibbleflow.options.base import Options, declared_options


def command_line(words: Sequence[str], kind: type[Options], values: Mapping[str, Any]) -> str:
    """Return `nibbleflow WORDS` with each value that is not its option's default, quoted for a shell."""
    arguments = []
    flags = []
    for name, option in declared_options(kind).items():
        value = values.get(name, option.default)
        flag = option.flags[0] if option.flags else "--" + name.replace("_", "-")
        if value == option.default or value is None:
            continue
        if option.argument:
            arguments.append(str(value))
        elif isinstance(value, bool):
            flags.append(flag if value else flag.replace("--", "--no-", 1))
        else:
            for item in map(as_text, value if isinstance(value, list) else [value]):
                flags += [f"{flag}={item}"] if item.startswith("-") else [flag, item]
    return shlex.join(["nibbleflow", *words, *arguments, *flags])


def as_text(value: Any) -> str:
    """Write one value as it is typed after its flag."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value)
