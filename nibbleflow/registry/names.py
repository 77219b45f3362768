"""Validates model names, aliases and versions. None of them can hold a path."""

import logging
import re
from functools import cache

from nibbleflow.errors import UsageError

log = logging.getLogger(__name__)
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
VERSION = re.compile(r"[0-9a-f]{12}")


def check_name(name: str, kind: str = "model name") -> str:
    """Return the name, or raise UsageError if it is not valid. `kind` is what the error calls it."""
    if not NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} cannot be a {kind}: use up to 100 letters, digits, '.', '_' and '-', "
            "beginning with a letter or digit."
        )
    return name


def check_alias(alias: str) -> str:
    """Return the alias, or raise UsageError if it is not a valid name or looks like a version."""
    if VERSION.fullmatch(alias):
        raise UsageError(f"{alias!r} cannot be an alias: it would be read as a version.")
    return check_name(alias, "alias")


def without_strays(folders: list[str], url: str) -> list[str]:
    """Leave out the folders under `url` that cannot be a model or an alias, such as a file server's own."""
    for folder in folders:
        if not NAME.fullmatch(folder):
            _warn_once(folder, url)
    return [folder for folder in folders if NAME.fullmatch(folder)]


@cache
def _warn_once(folder: str, url: str) -> None:
    log.warning("The folder %r in %s is not nibbleflow's, and is passed over.", folder, url)


def split_reference(reference: str) -> tuple[str, str]:
    """Split NAME@ALIAS or NAME@VERSION at the @, and validate both parts."""
    name, _, selector = reference.partition("@")
    if not selector:
        raise UsageError(f"{reference!r} must be NAME@ALIAS or NAME@VERSION.")
    return check_name(name), check_name(selector, "version or alias")
