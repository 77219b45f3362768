"""A checkpoint's tokenizer, read from tokenizer.json alone so that no code from the folder runs."""

from pathlib import Path

import xxhash
from tokenizers import Tokenizer

from nibbleflow.checkpoint.description import TOKENIZER
from nibbleflow.errors import CheckpointError, Fault

_identities: dict[bytes, str] = {}


def load_tokenizer(folder: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str((folder / TOKENIZER).read_text(encoding="utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise CheckpointError(folder, [Fault(TOKENIZER, f"cannot be loaded ({error})")]) from None
    # Training scripts leave these settings in the file, and they would cut or pad prompts.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def tokenizer_identity(folder: Path) -> str:
    """Equal for files that differ only in spelling, as when another library version saved them."""
    key = xxhash.xxh3_128_digest((folder / TOKENIZER).read_bytes())
    if key not in _identities:
        _identities[key] = xxhash.xxh3_64_hexdigest(load_tokenizer(folder).to_str().encode())
    return _identities[key]
