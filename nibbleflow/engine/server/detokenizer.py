"""Turns generated tokens into text, and finds stop strings in them."""

from collections.abc import Sequence
from functools import cache, lru_cache

from tokenizers import Tokenizer

CONTEXT_TOKENS = 4  # of the prompt; some tokenizers drop a leading space when there is nothing before it
REPLACEMENT_CHARACTER = "\ufffd"  # what the bytes of an incomplete character decode to
MAX_CHARACTER_BYTES = 4


class Detokenizer:
    """A tokenizer's decoding, with the caches that all requests share."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.special_token_ids = {
            token for token, added in tokenizer.get_added_tokens_decoder().items() if added.special
        }
        self.token_text = cache(self._token_text)
        self.stop_checker = lru_cache(maxsize=64)(self._stop_checker)

    def continuation(self, context: Sequence[int], tokens: Sequence[int], skip_special: bool) -> str:
        """Return the text that `tokens` add after the tokens of `context`.

        An incomplete last character is decoded apart: byte fallback would lose the bytes before it too.
        """
        text = self._decode_after(context, tokens, skip_special)
        if not text.endswith(REPLACEMENT_CHARACTER):
            return text
        for num_trailing in range(1, min(MAX_CHARACTER_BYTES, len(tokens))):
            complete_text = self._decode_after(context, tokens[:-num_trailing], skip_special)
            if not complete_text.endswith(REPLACEMENT_CHARACTER):
                return complete_text + self.tokenizer.decode(tokens[-num_trailing:], skip_special)
        return text

    def _decode_after(self, context: Sequence[int], tokens: Sequence[int], skip_special: bool) -> str:
        context, context_text = self.decode_from_boundary(context[-CONTEXT_TOKENS:], skip_special)
        text = self.tokenizer.decode([*context, *tokens], skip_special)
        if text.startswith(context_text):
            return text[len(context_text) :]
        return self.tokenizer.decode(tokens, skip_special)

    def decode_from_boundary(self, tokens: Sequence[int], skip_special: bool) -> tuple[Sequence[int], str]:
        """Drop leading tokens that begin inside a character, and return the other tokens and their text.

        Byte-fallback decoders lose every byte that follows an incomplete character.
        """
        for num_skipped in range(MAX_CHARACTER_BYTES):
            text = self.tokenizer.decode(tokens[num_skipped:], skip_special)
            if not text.startswith(REPLACEMENT_CHARACTER):
                break
        return tokens[num_skipped:], text

    def _token_text(self, token: int) -> str:
        return self.tokenizer.decode([token], False)

    def _stop_checker(self, stops: tuple[str, ...]) -> "StopChecker":
        return StopChecker(self, stops)


class IncrementalDetokenizer:
    """The text of one streamed generation, for which each token is decoded once."""

    def __init__(self, detokenizer: Detokenizer, prompt_tail: Sequence[int], skip_special: bool) -> None:
        self._detokenizer = detokenizer
        self._context = prompt_tail
        self._skip_special = skip_special
        self._text = ""
        self._num_decoded = 0

    def update(self, tokens: Sequence[int], is_last: bool) -> str:
        """Take all tokens so far, and return all text so far. An incomplete character waits for its end."""
        new_tokens = tokens[self._num_decoded :]
        new_text = self._detokenizer.continuation(self._context, new_tokens, self._skip_special)
        if is_last or (new_text and not new_text.endswith(REPLACEMENT_CHARACTER)):
            self._text = self._text + new_text
            self._num_decoded = len(tokens)
            visible_tokens = (
                token
                for token in new_tokens
                if not (self._skip_special and token in self._detokenizer.special_token_ids)
            )
            self._context = [*self._context, *visible_tokens][-CONTEXT_TOKENS:]
        return self._text


class StopChecker:
    """A search for one set of stop strings, shared by the generations that have that set."""

    def __init__(self, detokenizer: Detokenizer, stops: tuple[str, ...]) -> None:
        self._detokenizer = detokenizer
        self._stops = stops
        # A token has at least one byte, so this many tokens hold any of the stop strings.
        self._window_tokens = max(len(stop.encode()) for stop in stops) + MAX_CHARACTER_BYTES
        self._last_characters = {stop[-1] for stop in stops} | {REPLACEMENT_CHARACTER}
        self._can_complete: dict[int, bool] = {}  # by token id

    def find_completed_stop(self, prompt_tail: Sequence[int], tokens: Sequence[int]) -> str | None:
        """Return the stop string that the last token completes. Most tokens are ruled out undecoded."""
        can_complete = self._can_complete.get(tokens[-1])
        if can_complete is None:
            token_text = self._detokenizer.token_text(tokens[-1])
            can_complete = not self._last_characters.isdisjoint(token_text + " ")
            self._can_complete[tokens[-1]] = can_complete
        if not can_complete:
            return None
        if len(tokens) <= self._window_tokens:
            text = self._detokenizer.continuation(prompt_tail, tokens, skip_special=False)
        else:
            window = tokens[-self._window_tokens :]
            _, text = self._detokenizer.decode_from_boundary(window, skip_special=False)
        return min((stop for stop in self._stops if stop in text), key=text.find, default=None)

    def trim_partial_stop(self, text: str) -> str:
        """Return the text without any ending that later tokens could turn into a stop string."""
        end = len(text)
        for stop in self._stops:
            start = text.find(stop[0], max(0, len(text) - len(stop)))
            while 0 <= start < end and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1)
            if start >= 0:
                end = min(end, start)
        return text[:end]
