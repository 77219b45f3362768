"""The text that a model reads while its activations are measured."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from nibbleflow.errors import NibbleflowError
from nibbleflow.records import TABLE_SUFFIXES, Record, read_records, read_text

BUILT_IN = Path(__file__).with_name("calibration.txt")  # model-written
MAX_TEXTS, MAX_TOKENS_EACH = 512, 512


@dataclass(frozen=True)
class Calibration:
    name: str
    texts: list[str]

    def tokenize(self, tokenizer: Tokenizer, context: int) -> list[list[int]]:
        """A long text is cut into several sequences."""
        size = min(MAX_TOKENS_EACH, context)
        encoded = [encoding.ids for encoding in tokenizer.encode_batch(self.texts)]
        sequences = [ids[start : start + size] for ids in encoded for start in range(0, len(ids), size)]
        if not sequences:
            raise NibbleflowError(f"The calibration text {self.name} has no tokens.")
        return sequences[:MAX_TEXTS]

    def provenance(self, sequences: list[list[int]]) -> dict[str, Any]:
        return {
            "name": self.name,
            "sha256": hashlib.sha256("\0".join(self.texts).encode()).hexdigest(),
            "sequences": len(sequences),
            "tokens": sum(map(len, sequences)),
        }


def load_calibration(path: Path | None) -> Calibration:
    """A table gives one text a row; in any other file, blank lines part the texts."""
    if path and path.suffix.lower() in TABLE_SUFFIXES:
        texts = [_text_of(record) for record in read_records(path)]
    else:
        texts = read_text(path or BUILT_IN).split("\n\n")
    if not (texts := [text.strip() for text in texts if text.strip()]):
        raise NibbleflowError(f"{path} has no text to calibrate on.")
    return Calibration(path.name if path else "built-in", texts[:MAX_TEXTS])


def _text_of(record: Record) -> str:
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
