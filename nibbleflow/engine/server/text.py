"""Turns generated tokens into text, and finds stop strings in them."""

from collections.abc import Sequence
from functools import cache, lru_cache

from tokenizers import Tokenizer

CONTEXT_TOKENS = 4  # of the prompt; some tokenizers drop a leading space when there is nothing before it
BROKEN_CHARACTER = "\ufffd"
MAX_CHARACTER_BYTES = 4


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.special = {
            token for token, added in tokenizer.get_added_tokens_decoder().items() if added.special
        }
        self.piece = cache(self._piece)
        self.stop_finder = lru_cache(maxsize=64)(self._stop_finder)

    def continuation(self, before: Sequence[int], tokens: Sequence[int], skip_special: bool) -> str:
        """An unfinished last character is decoded apart: byte fallback would lose the bytes before it too."""
        text = self._decode_after(before, tokens, skip_special)
        for cut in range(1, min(MAX_CHARACTER_BYTES, len(tokens))) if text.endswith(BROKEN_CHARACTER) else ():
            if not (whole := self._decode_after(before, tokens[:-cut], skip_special)).endswith(
                BROKEN_CHARACTER
            ):
                return whole + self.tokenizer.decode(tokens[-cut:], skip_special)
        return text

    def _decode_after(self, before: Sequence[int], tokens: Sequence[int], skip_special: bool) -> str:
        before, start = self.from_whole_character(before[-CONTEXT_TOKENS:], skip_special)
        whole = self.tokenizer.decode([*before, *tokens], skip_special)
        return whole[len(start) :] if whole.startswith(start) else self.tokenizer.decode(tokens, skip_special)

    def from_whole_character(self, tokens: Sequence[int], skip_special: bool) -> tuple[Sequence[int], str]:
        """Without leading pieces of a character: byte-fallback decoders lose every byte that follows one."""
        for skipped in range(MAX_CHARACTER_BYTES):
            if not (text := self.tokenizer.decode(tokens[skipped:], skip_special)).startswith(
                BROKEN_CHARACTER
            ):
                break
        return tokens[skipped:], text

    def _piece(self, token: int) -> str:
        return self.tokenizer.decode([token], False)

    def _stop_finder(self, stops: tuple[str, ...]) -> "StopFinder":
        return StopFinder(self, stops)


class GrowingText:
    """Decodes each token once. A character that is not whole yet waits for its last byte."""

    def __init__(self, detokenizer: Detokenizer, prompt_end: Sequence[int], skip_special: bool) -> None:
        self._detokenizer = detokenizer
        self._before = prompt_end
        self._skip_special = skip_special
        self._text = ""
        self._decoded = 0

    def extend(self, tokens: Sequence[int], is_last: bool) -> str:
        """`tokens` are all of them so far, and so is the text."""
        fresh = tokens[self._decoded :]
        added = self._detokenizer.continuation(self._before, fresh, self._skip_special)
        if is_last or (added and not added.endswith(BROKEN_CHARACTER)):
            self._text = self._text + added
            self._decoded = len(tokens)
            shown = (
                token for token in fresh if not (self._skip_special and token in self._detokenizer.special)
            )
            self._before = [*self._before, *shown][-CONTEXT_TOKENS:]
        return self._text


class StopFinder:
    def __init__(self, detokenizer: Detokenizer, stops: tuple[str, ...]) -> None:
        self._detokenizer = detokenizer
        self._stops = stops
        self._window = (
            max(len(stop.encode()) for stop in stops) + MAX_CHARACTER_BYTES
        )  # a token has a byte or more
        self._endings = {stop[-1] for stop in stops} | {BROKEN_CHARACTER}
        self._could_end: dict[int, bool] = {}

    def completed_by_last(self, prompt_end: Sequence[int], tokens: list[int]) -> str | None:
        """The stop string that the newest token completes. Most tokens are ruled out without decoding."""
        if (possible := self._could_end.get(tokens[-1])) is None:
            piece = self._detokenizer.piece(tokens[-1])
            possible = self._could_end[tokens[-1]] = not self._endings.isdisjoint(piece + " ")
        if not possible:
            return None
        if len(tokens) <= self._window:
            text = self._detokenizer.continuation(prompt_end, tokens, skip_special=False)
        else:
            _, text = self._detokenizer.from_whole_character(tokens[-self._window :], skip_special=False)
        return min((stop for stop in self._stops if stop in text), key=text.find, default=None)

    def without_beginning_of_stop(self, text: str) -> str:
        """What no later token can turn into part of a stop string."""
        end = len(text)
        for stop in self._stops:
            place = text.find(stop[0], max(0, len(text) - len(stop)))
            while 0 <= place < end and not stop.startswith(text[place:]):
                place = text.find(stop[0], place + 1)
            end = min(end, place) if place >= 0 else end
        return text[:end]
