"""Tokenizes prompts beside the event loop, and stops as soon as they are known not to fit."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tokenizers import Tokenizer

from nibbleflow.engine.server.limits import (
    MAX_CHARACTERS_PER_TOKEN,
    MAX_PROMPT_CHARACTERS,
    MAX_PROMPT_TOKENS,
)
from nibbleflow.errors import UsageError

# A tokenizer takes some hundred bytes for each character that it is given at once.
GROUP_CHARACTERS = 1 << 18
PIECE_CHARACTERS = 1 << 15
TOKENS_PER_CUT = 64  # more than cutting a text at any place adds to its tokens
TOO_MANY_TOKENS = f"One request's prompts, times n, may have at most {MAX_PROMPT_TOKENS:,} tokens."


class PromptEncoder:
    """Turns a request's texts into token ids. Long texts take turns on one thread, so short ones go on."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._long_texts = ThreadPoolExecutor(1, "tokenize")

    async def encode(
        self, texts: list[str], context_length: int, add_special_tokens: bool
    ) -> list[list[int]]:
        """Return each text's token ids. Raise UsageError if one exceeds the context, or all the limit."""
        longest = max(map(len, texts))
        if longest > context_length * MAX_CHARACTERS_PER_TOKEN:
            raise UsageError(_too_long(longest, context_length))
        if longest > MAX_PROMPT_CHARACTERS:
            raise UsageError(f"A prompt may have at most {MAX_PROMPT_CHARACTERS:,} characters.")
        loop = asyncio.get_running_loop()
        prompts: list[list[int]] = []
        num_tokens = 0
        for group in _groups(texts):
            is_long = len(group[0]) > GROUP_CHARACTERS
            if is_long:
                await self._require_room(group[0], context_length)
            encode_group = partial(self._encode, group, add_special_tokens)
            group_prompts = await loop.run_in_executor(self._long_texts if is_long else None, encode_group)
            prompts += group_prompts
            num_tokens += sum(map(len, group_prompts))
            if num_tokens > MAX_PROMPT_TOKENS:
                raise UsageError(TOO_MANY_TOKENS)
            if (length := max(map(len, group_prompts))) > context_length:
                raise UsageError(
                    f"The prompt's {length} tokens exceed the context length of {context_length}."
                )
        return prompts

    async def _require_room(self, text: str, context_length: int) -> None:
        """Count a long text's tokens piece by piece, and raise UsageError once they exceed the context."""
        loop = asyncio.get_running_loop()
        min_tokens = 0
        for start in range(0, len(text), PIECE_CHARACTERS):
            piece = text[start : start + PIECE_CHARACTERS]
            (tokens,) = await loop.run_in_executor(self._long_texts, self._encode, [piece], False)
            min_tokens += len(tokens) - TOKENS_PER_CUT
            if min_tokens > context_length:
                raise UsageError(_too_long(len(text), context_length))

    def _encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        try:
            encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        except (TypeError, UnicodeError):
            raise UsageError("text is not valid Unicode.") from None
        return [encoding.ids for encoding in encodings]


def _groups(texts: list[str]) -> Iterator[list[str]]:
    """Yield the texts in order, in groups of up to GROUP_CHARACTERS. A longer text is alone."""
    group: list[str] = []
    num_characters = 0
    for text in texts:
        if group and num_characters + len(text) > GROUP_CHARACTERS:
            yield group
            group = []
            num_characters = 0
        group.append(text)
        num_characters += len(text) + 1
    yield group


def _too_long(num_characters: int, context_length: int) -> str:
    return f"A prompt of {num_characters} characters is longer than the context of {context_length} tokens."
