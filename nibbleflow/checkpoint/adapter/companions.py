"""Chooses a merged model's tokenizer, chat template and other small files. The adapter's win."""

import shutil
from collections.abc import Collection
from pathlib import Path

from nibbleflow.checkpoint.chat import OLDER_TEMPLATE, TEMPLATE, read_chat
from nibbleflow.checkpoint.description import COMPANION_FILES, TOKENIZER
from nibbleflow.errors import CheckpointError, Fault

VOCABULARY_FILES = ("added_tokens.json", "tokenizer.model", "vocab.json", "merges.txt")
TOKENIZER_FILES = (*VOCABULARY_FILES, "special_tokens_map.json")


def require_readable_tokenizer(files: Collection[str], name: str) -> None:
    """Refuse an adapter that has a vocabulary of its own, but not in the one file that is read."""
    own = [file for file in VOCABULARY_FILES if file in files]
    if own and TOKENIZER not in files:
        remedy = f"Save its fast tokenizer there, or remove {', '.join(own)} to use the base's."
        raise CheckpointError(name, [Fault(TOKENIZER, "missing")], remedy)


def copy_companions(adapter: Path, base: Path, out: Path) -> None:
    """Copy the adapter's files, and those of the base's that do not contradict them."""
    superseded: list[str] = []
    if (adapter / TOKENIZER).is_file():
        superseded += TOKENIZER_FILES
    if read_chat(adapter).template is not None:
        superseded += [TEMPLATE, OLDER_TEMPLATE]
    for name in COMPANION_FILES:
        if (adapter / name).is_file():
            shutil.copyfile(adapter / name, out / name)
        elif (base / name).is_file() and name not in superseded:
            shutil.copyfile(base / name, out / name)
    # The base may have kept its template in a tokenizer_config.json that the adapter's has replaced.
    if read_chat(out).template is None and (template := read_chat(base).template):
        (out / TEMPLATE).write_bytes(template.encode())
