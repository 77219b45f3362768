"""Loads the calibration text, on which a model's activations are measured."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from nibbleflow.checkpoint.chat import ChatConfig
from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.files.hub import HubRepository
from nibbleflow.files.tables import MAX_FILE_BYTES, TABLE_SUFFIXES, TableRow, read_table, read_text
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.inputs import local_file

BUILT_IN = Path(__file__).with_name("calibration.txt")  # model-written
BUILT_IN_NAME = "built-in"
MAX_TEXTS = 512
MAX_SEQUENCE_LENGTH = 512
HUB_PREFIX = "hf://datasets/"
Chat = list[dict[str, Any]]


@dataclass(frozen=True)
class Calibration:
    """A calibration data set, and the number of its tokens to use."""

    name: str
    texts: list[str | Chat]
    max_tokens: int | None = None
    sampled_tokens: int | None = None  # that the model is to add; None leaves that to the run

    @property
    def is_default(self) -> bool:
        """Whether the user has said nothing about what to calibrate on."""
        return self.name == BUILT_IN_NAME and self.max_tokens is None

    def plain_texts(self) -> list[str]:
        """Return the texts, with each chat as lines that name their roles."""
        return [text if isinstance(text, str) else _as_lines(text) for text in self.texts]

    def tokenize(
        self, tokenizer: Tokenizer, context_length: int, chat: ChatConfig | None = None
    ) -> list[list[int]]:
        """Tokenize the texts, splitting a long one into several sequences, up to the token budget.

        Chats go through the model's template, if it has one.
        """
        seq_len = min(MAX_SEQUENCE_LENGTH, context_length)
        encoded = [encoding.ids for encoding in tokenizer.encode_batch(self.plain_texts())]
        for index, text in enumerate(self.texts):
            if chat and chat.template and not isinstance(text, str):
                encoded[index] = tokenizer.encode(self._render(chat, index), add_special_tokens=False).ids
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

    def _render(self, chat: ChatConfig, index: int) -> str:
        from nibbleflow.engine.server.chat_template import render_chat  # imports transformers

        messages = self.texts[index]
        assert not isinstance(messages, str)
        try:
            return render_chat(
                chat, messages, {"add_generation_prompt": messages[-1]["role"] != "assistant"}, False
            )
        except UsageError as error:
            raise NibbleflowError(f"{self.name}, chat {index + 1}: {error}") from None

    def provenance(self, sequences: list[list[int]], sampled: list[list[int]]) -> dict[str, Any]:
        """Describe the data set for a checkpoint's manifest."""
        return {
            "name": self.name,
            "sha256": hashlib.sha256("\0".join(self.plain_texts()).encode()).hexdigest(),
            "sequences": len(sequences),
            "tokens": sum(map(len, sequences)),
            "sampled_tokens": sum(map(len, sampled)),
        }


def load_calibration(
    location: str | Path | None,
    max_tokens: int | None = None,
    hub: HubOptions | None = None,
    sampled_tokens: int | None = None,
) -> Calibration:
    """Load a file, a hub data set or, by default, the built-in text.

    A table gives one text a row. In any other file, blank lines separate the texts.
    """
    if max_tokens is not None and max_tokens < 1:
        raise UsageError("The number of calibration tokens must be positive.")
    path = location or BUILT_IN
    name = Path(location).name if location else BUILT_IN_NAME
    if str(location).startswith(HUB_PREFIX):
        path, name = _from_hub(str(location).removeprefix(HUB_PREFIX), hub or HubOptions())
    with local_file(path) as file:
        if file.suffix.lower() in TABLE_SUFFIXES:
            texts = [_text_of(row) for row in read_table(file)[: 4 * MAX_TEXTS]]
        else:
            texts = [*read_text(file).split("\n\n")]
    stripped = (text.strip() if isinstance(text, str) else text for text in texts)
    texts = [text for text in stripped if text]
    if not texts:
        raise NibbleflowError(f"{path} has no text to calibrate on.")
    return Calibration(name, texts[:MAX_TEXTS], max_tokens, sampled_tokens)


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


def _text_of(row: TableRow) -> str | Chat:
    """Return a row's text, its chat messages, or its question and answer."""
    match row.fields:
        case {"text": str(text)}:
            return text
        case {"messages": list(messages)} if all(map(_is_text_message, messages)):
            return [{"role": "user"} | message for message in messages]
        case {"question": str(question), "answer": str() | int() | float() as answer}:
            return f"Question: {question}\nAnswer: {answer}"
    raise NibbleflowError(f"{row.location}: expected `text`, `messages`, or `question` and `answer`.")


def _as_lines(chat: Chat) -> str:
    return "\n".join(f"{message['role']}: {message['content']}" for message in chat)


def _is_text_message(message: object) -> bool:
    return isinstance(message, dict) and isinstance(message.get("content"), str)
