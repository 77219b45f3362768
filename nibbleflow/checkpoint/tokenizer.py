"""Loads a checkpoint's tokenizer from tokenizer.json alone, so that no code from the folder runs."""

from functools import lru_cache
from pathlib import Path

import xxhash
from tokenizers import Tokenizer

from nibbleflow.checkpoint.description import TOKENIZER
from nibbleflow.errors import CheckpointError, Fault


def load_tokenizer(folder: Path) -> Tokenizer:
    """Load a folder's tokenizer. It is shared between callers, so it must not be changed."""
    try:
        return _parse((folder / TOKENIZER).read_bytes())
    except Exception as error:  # tokenizers raises nothing narrower
        raise CheckpointError(folder, [Fault(TOKENIZER, f"cannot be loaded ({error})")]) from None


def tokenizer_identity(folder: Path) -> str:
    """Hash the tokenizer, ignoring how its file is formatted, as when another library version saved it."""
    return _identity(load_tokenizer(folder))


@lru_cache(maxsize=2)
def _parse(content: bytes) -> Tokenizer:
    tokenizer = Tokenizer.from_str(content.decode("utf-8-sig"))
    # Training scripts leave these settings in the file, and they would cut or pad prompts.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


@lru_cache(maxsize=2)
def _identity(tokenizer: Tokenizer) -> str:
    return xxhash.xxh3_64_hexdigest(tokenizer.to_str().encode())
