"""Chooses a merged model's tokenizer, chat template and other small files. The adapter's win."""

from collections.abc import Collection
from pathlib import Path

from nibbleflow.checkpoint.contents import (
    TEMPLATE,
    TEMPLATE_FILES,
    TOKENIZER,
    TOKENIZER_CONFIG,
    VOCABULARIES,
    VOCABULARY_FILES,
    companion_files,
    copy_files,
    list_folder,
    matching,
)
from nibbleflow.checkpoint.tokenizer import read_tokenizer
from nibbleflow.errors import CheckpointError, Fault
from nibbleflow.files.small import read_json


def require_readable_tokenizer(files: Collection[str], name: str) -> None:
    """Refuse an adapter that has part of a vocabulary, which might not fit the rest of its base's."""
    own = matching(files, ["added_tokens.json", "merges.txt"])
    if own and not matching(files, VOCABULARIES):
        remedy = f"Save its whole tokenizer there, or remove {', '.join(own)} to use the base's."
        raise CheckpointError(name, [Fault(TOKENIZER, "missing")], remedy)


def copy_companions(adapter: Path, base: Path, out: Path) -> None:
    """Copy the adapter's files, and those of the base's that do not contradict them."""
    own = companion_files(list_folder(adapter))
    inherited = set(companion_files(list_folder(base))).difference(own)
    if matching(own, VOCABULARIES):
        inherited.difference_update(matching(inherited, VOCABULARY_FILES))
    tokenizer_config = read_json(adapter, TOKENIZER_CONFIG) or {}
    has_template = matching(own, TEMPLATE_FILES) or tokenizer_config.get("chat_template")
    if has_template:
        inherited.difference_update(matching(inherited, TEMPLATE_FILES))
    copy_files(own, adapter, out)
    copy_files(inherited, base, out)
    # The base may have kept its template in a tokenizer_config.json that the adapter's has replaced.
    may_be_lost = TOKENIZER_CONFIG in own and not has_template and not (out / TEMPLATE).exists()
    if may_be_lost and (template := read_tokenizer(base).chat_template):
        (out / TEMPLATE).write_bytes(template.encode())
