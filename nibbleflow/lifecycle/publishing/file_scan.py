"""Looks for private text in a version's own files, which cannot be edited without changing the version."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from safetensors import safe_open

from nibbleflow.checkpoint.contents import COMPANION_FILES, VOCABULARY_FILES, matching
from nibbleflow.checkpoint.description import CONFIG, QUANT_CONFIG
from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.errors import Fault
from nibbleflow.files.shards import INDEX
from nibbleflow.quantize.report import REPORT

MODEL_FILES = (*COMPANION_FILES, CONFIG, QUANT_CONFIG, INDEX, REPORT, "*.safetensors", "README.md")
# A vocabulary holds every kind of string, and a licence is not the user's text.
UNSCANNED_FILES = (*VOCABULARY_FILES, "LICENSE*", "NOTICE*", "USE_POLICY*")
PRIVATE_TEXT = {
    "a local path": re.compile(
        r"""
        "(~|\.\.?)?/[\w.-]+/[^"]*" | "[A-Za-z]:\\\\
        | "_?name_or_path":\s*"(\.|/|[^"/]*/[^"/]*/)
        | (?<![\w./-])/(home|Users|root|mnt|data|scratch|tmp|workspace)/\w
        """,
        re.VERBOSE,
    ),
    "a bucket's address": re.compile(r"\b(s3|gs)://\w"),
    "a key": re.compile(r"\bhf_[A-Za-z0-9]{30,}|\b(AKIA|ASIA)[A-Z0-9]{16}\b|BEGIN [A-Z ]*PRIVATE KEY"),
}


def private_findings(folder: Path, manifest: Manifest) -> Iterator[Fault]:
    """Name each file that is no part of a model, or that seems to hold a path, an address or a key."""
    model_files = matching(manifest.files, MODEL_FILES)
    for name in sorted(manifest.files.keys() - model_files):
        yield Fault(name, "it is not one of a model's files")
    for name in sorted(set(model_files).difference(matching(model_files, UNSCANNED_FILES))):
        text = _text_of(folder / name)
        for kind, pattern in PRIVATE_TEXT.items():
            if found := pattern.search(text):
                line = text.count("\n", 0, found.start()) + 1
                place = "its metadata" if name.endswith(".safetensors") else f"line {line}"
                yield Fault(name, f"{place} seems to hold {kind}")


def _text_of(path: Path) -> str:
    if path.suffix != ".safetensors":
        return path.read_text(errors="replace")
    with safe_open(path, "numpy") as shard:
        return json.dumps(shard.metadata())
