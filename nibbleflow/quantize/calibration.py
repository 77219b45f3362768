"""The text that a model reads while its activations are measured."""

import hashlib
from dataclasses import dataclass, replace
from itertools import accumulate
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
MAX_TOKENS_EACH = 512
HUB_PREFIX = "hf://datasets/"


@dataclass(frozen=True)
class Calibration:
    name: str
    texts: list[str]
    max_tokens: int | None = None

    def tokenize(self, tokenizer: Tokenizer, context: int) -> list[list[int]]:
        """A long text is cut into several sequences."""
        size = min(MAX_TOKENS_EACH, context)
        encoded = [encoding.ids for encoding in tokenizer.encode_batch(self.texts)]
        sequences = [ids[start : start + size] for ids in encoded for start in range(0, len(ids), size)]
        if not sequences:
            raise NibbleflowError(f"The calibration text {self.name} has no tokens.")
        sequences = sequences[:MAX_TEXTS]
        budget = self.max_tokens or MAX_TEXTS * MAX_TOKENS_EACH
        starts = accumulate(map(len, sequences), initial=0)
        return [
            ids[: budget - start] for ids, start in zip(sequences, starts, strict=False) if start < budget
        ]

    def provenance(self, sequences: list[list[int]]) -> dict[str, Any]:
        return {
            "name": self.name,
            "sha256": hashlib.sha256("\0".join(self.texts).encode()).hexdigest(),
            "sequences": len(sequences),
            "tokens": sum(map(len, sequences)),
        }


def load_calibration(
    where: str | Path | None, max_tokens: int | None = None, hub: HubOptions | None = None
) -> Calibration:
    """A table gives one text a row; in any other file, blank lines part the texts."""
    if max_tokens is not None and max_tokens < 1:
        raise UsageError("The number of calibration tokens must be positive.")
    path = where or BUILT_IN
    name = Path(where).name if where else "built-in"
    if str(where).startswith(HUB_PREFIX):
        path, name = _from_hub(str(where).removeprefix(HUB_PREFIX), hub or HubOptions())
    with local_file(path) as file:
        if file.suffix.lower() in TABLE_SUFFIXES:
            texts = [_text_of(record) for record in read_table(file)[: 4 * MAX_TEXTS]]
        else:
            texts = read_text(file).split("\n\n")
    if not (texts := [text.strip() for text in texts if text.strip()]):
        raise NibbleflowError(f"{path} has no text to calibrate on.")
    return Calibration(name, texts[:MAX_TEXTS], max_tokens)


def _from_hub(reference: str, hub: HubOptions) -> tuple[Path, str]:
    """OWNER/NAME/FILE, or OWNER/NAME for its first file of training rows. A test split is never guessed."""
    parts = reference.strip("/").split("/")
    repo_id = "/".join(parts[:2])
    file = "/".join(parts[2:])
    repository = HubRepository(repo_id, replace(hub, revision=None), "dataset")  # a revision is the model's
    training = [
        name for name in sorted(repository.files) if "train" in name and name.endswith(TABLE_SUFFIXES)
    ]
    if (file := file or next(iter(training), "")) not in repository.files:
        raise NibbleflowError(
            f"{repo_id} has no {file or 'train file'}. Name one: {HUB_PREFIX}{repo_id}/FILE."
        )
    if (repository.files[file].size or 0) > MAX_FILE_BYTES:
        raise NibbleflowError(
            f"{repo_id}/{file} is larger than {MAX_FILE_BYTES >> 30} GiB. Name a smaller file."
        )
    repository.ensure([file])
    return repository.folder / file, f"{HUB_PREFIX}{repo_id}@{repository.commit}/{file}"


def _text_of(record: TableRow) -> str:
    match record.fields:
        case {"text": str(text)}:
            return text
        case {"messages": list(turns)} if all(
            isinstance(t, dict) and isinstance(t.get("content"), str) for t in turns
        ):
            return "\n".join(f"{turn.get('role', 'user')}: {turn['content']}" for turn in turns)
        case {"question": str(question), "answer": str() | int() | float() as answer}:
            return f"Question: {question}\nAnswer: {answer}"
    raise NibbleflowError(f"{record.place}: expected `text`, `messages`, or `question` and `answer`.")
