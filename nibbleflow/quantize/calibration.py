"""Loads the calibration text, on which a model's activations are measured."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.files.hub import HubRepository
from nibbleflow.files.tables import MAX_FILE_BYTES, TABLE_SUFFIXES, TableRow, read_table, read_text
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.inputs import local_file

BUILT_IN = Path(__file__).with_name("calibration.txt")  # model-written
MAX_TEXTS = 512
MAX_SEQUENCE_LENGTH = 512
HUB_PREFIX = "hf://datasets/"


@dataclass(frozen=True)
class Calibration:
    """A calibration data set, and the number of its tokens to use."""

    name: str
    texts: list[str]
    max_tokens: int | None = None

    def tokenize(self, tokenizer: Tokenizer, context_length: int) -> list[list[int]]:
        """Tokenize the texts, splitting a long one into several sequences, up to the token budget."""
        seq_len = min(MAX_SEQUENCE_LENGTH, context_length)
        encoded = [encoding.ids for encoding in tokenizer.encode_batch(self.texts)]
        sequences = [ids[start : start + seq_len] for ids in encoded for start in range(0, len(ids), seq_len)]
        if not sequences:
            raise NibbleflowError(f"The calibration text {self.name} has no tokens.")
        tokens_left = self.max_tokens or MAX_TEXTS * MAX_SEQUENCE_LENGTH
        within_budget = []
        for ids in sequences[:MAX_TEXTS]:
            if tokens_left <= 0:
                break
            within_budget.append(ids[:tokens_left])
            tokens_left -= len(ids)
        return within_budget

    def provenance(self, sequences: list[list[int]]) -> dict[str, Any]:
        """Describe the data set for a checkpoint's manifest."""
        return {
            "name": self.name,
            "sha256": hashlib.sha256("\0".join(self.texts).encode()).hexdigest(),
            "sequences": len(sequences),
            "tokens": sum(map(len, sequences)),
        }


def load_calibration(
    location: str | Path | None, max_tokens: int | None = None, hub: HubOptions | None = None
) -> Calibration:
    """Load a file, a hub data set or, by default, the built-in text.

    A table gives one text a row. In any other file, blank lines separate the texts.
    """
    if max_tokens is not None and max_tokens < 1:
        raise UsageError("The number of calibration tokens must be positive.")
    path = location or BUILT_IN
    name = Path(location).name if location else "built-in"
    if str(location).startswith(HUB_PREFIX):
        path, name = _from_hub(str(location).removeprefix(HUB_PREFIX), hub or HubOptions())
    with local_file(path) as file:
        if file.suffix.lower() in TABLE_SUFFIXES:
            texts = [_text_of(row) for row in read_table(file)[: 4 * MAX_TEXTS]]
        else:
            texts = read_text(file).split("\n\n")
    texts = [text.strip() for text in texts if text.strip()]
    if not texts:
        raise NibbleflowError(f"{path} has no text to calibrate on.")
    return Calibration(name, texts[:MAX_TEXTS], max_tokens)


def _from_hub(reference: str, hub: HubOptions) -> tuple[Path, str]:
    """Download OWNER/NAME/FILE, and return its path and its name with the commit.

    OWNER/NAME alone means its first file of training rows. A test split is never guessed.
    """
    parts = reference.strip("/").split("/")
    repo_id = "/".join(parts[:2])
    file = "/".join(parts[2:])
    repository = HubRepository(repo_id, replace(hub, revision=None), "dataset")  # a revision is the model's
    if not file:
        train_files = [name for name in repository.files if "train" in name and name.endswith(TABLE_SUFFIXES)]
        file = min(train_files, default="")
    if file not in repository.files:
        raise NibbleflowError(
            f"{repo_id} has no {file or 'train file'}. Name one: {HUB_PREFIX}{repo_id}/FILE."
        )
    if (repository.files[file].size or 0) > MAX_FILE_BYTES:
        raise NibbleflowError(
            f"{repo_id}/{file} is larger than {MAX_FILE_BYTES >> 30} GiB. Name a smaller file."
        )
    repository.ensure([file])
    return repository.folder / file, f"{HUB_PREFIX}{repo_id}@{repository.commit}/{file}"


def _text_of(row: TableRow) -> str:
    """Return a row's text, its chat messages, or its question and answer."""
    match row.fields:
        case {"text": str(text)}:
            return text
        case {"messages": list(messages)} if all(map(_is_text_message, messages)):
            return "\n".join(f"{message.get('role', 'user')}: {message['content']}" for message in messages)
        case {"question": str(question), "answer": str() | int() | float() as answer}:
            return f"Question: {question}\nAnswer: {answer}"
    raise NibbleflowError(f"{row.location}: expected `text`, `messages`, or `question` and `answer`.")


def _is_text_message(message: object) -> bool:
    return isinstance(message, dict) and isinstance(message.get("content"), str)
