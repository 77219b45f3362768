"""Turns generated tokens into text, and finds stop strings in them."""

from collections.abc import Sequence
from functools import lru_cache

from tokenizers import Tokenizer

CONTEXT_TOKENS = 4  # of the prompt; some tokenizers drop a leading space when there is nothing before it
BROKEN_CHARACTER = "\ufffd"


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.stop_finder = lru_cache(maxsize=64)(self._stop_finder)

    def continuation(self, before: Sequence[int], tokens: Sequence[int], skip_special: bool) -> str:
        before = before[-CONTEXT_TOKENS:]
        start = self.tokenizer.decode(before, skip_special)
        whole = self.tokenizer.decode([*before, *tokens], skip_special)
        return whole[len(start) :] if whole.startswith(start) else self.tokenizer.decode(tokens, skip_special)

    def piece(self, token: int) -> str:
        return self.tokenizer.decode([token], False)

    def _stop_finder(self, stops: tuple[str, ...]) -> "StopFinder":
        return StopFinder(self, stops)


class StopFinder:
    def __init__(self, detokenizer: Detokenizer, stops: tuple[str, ...]) -> None:
        self._detokenizer, self._stops = detokenizer, stops
        self._window = max(len(stop.encode()) for stop in stops) + 1  # a token holds at least one byte
        self._endings = {stop[-1] for stop in stops} | {BROKEN_CHARACTER}
        self._could_end: dict[int, bool] = {}

    def completed_by_last(self, prompt_end: Sequence[int], tokens: list[int]) -> str | None:
        """The stop string that the newest token completes. Most tokens are ruled out without decoding."""
        if (possible := self._could_end.get(tokens[-1])) is None:
            piece = self._detokenizer.piece(tokens[-1])
            possible = self._could_end[tokens[-1]] = not self._endings.isdisjoint(piece + " ")
        if not possible:
            return None
        before = tokens[-self._window - CONTEXT_TOKENS : -self._window] or prompt_end
        text = self._detokenizer.continuation(before, tokens[-self._window :], skip_special=False)
        return min((stop for stop in self._stops if stop in text), key=text.find, default=None)
