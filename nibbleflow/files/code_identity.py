"""Hashes the code that decides a result, so that a result is not reused once that code has changed."""

import hashlib
import re
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
IMPORT = re.compile(rb"^\s*(?:from|import) (\w+)", re.MULTILINE)
# These only arrange and store the work. All else counts, so that a new package is never forgotten.
NO_ARITHMETIC = ("cli", "flows", "tasks", "lifecycle", "registry", "prefect.yaml")
NO_INFLUENCE = ("__pycache__", "pages")


def quantizer_identity() -> str:
    """Hash the source, data and libraries that decide a candidate's bytes."""
    return _identity((*NO_ARITHMETIC, "evaluate", "engine", "client"))


def evaluator_identity() -> str:
    """Hash the source, data and libraries that decide a model's answers and their marks."""
    return _identity((*NO_ARITHMETIC, "quantize"))


@cache
def _identity(left_out: tuple[str, ...]) -> str:
    """Hash the package's files but for those parts of it, and the version of each library they import."""
    digest = hashlib.sha256()
    imported: set[str] = set()
    for path in sorted(PACKAGE.rglob("*")):
        parts = path.relative_to(PACKAGE).parts
        is_ignored = any(part in NO_INFLUENCE or part.startswith(".") for part in parts)
        if parts[0] in left_out or is_ignored or not path.is_file():
            continue
        content = path.read_bytes()
        digest.update(f"{'/'.join(parts)} {hashlib.sha256(content).hexdigest()}\n".encode())
        if path.suffix == ".py":
            imported.update(name.decode() for name in IMPORT.findall(content))
    providers = _libraries_by_module()
    libraries = {library for name in imported - {PACKAGE.name} for library in providers.get(name, [])}
    for library in sorted(filter(None, libraries)):
        digest.update(f"{library} {metadata.version(library)}\n".encode())
    return digest.hexdigest()[:16]


@cache
def _libraries_by_module() -> Mapping[str, list[str]]:
    return metadata.packages_distributions()  # which reads the file list of every installed library
