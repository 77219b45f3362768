"""One prompt's way through the engine: from a checked order to the reply."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nibbleflow.engine.messages import Finished, GenerateRequest, Logprobs
from nibbleflow.engine.server.schema import SamplingParams
from nibbleflow.engine.server.text import CONTEXT_TOKENS, Detokenizer, GrowingText

NOT_FINITE = "The model produced logits that are NaN or infinite."
RELOADED = "The weights were replaced after part of this answer had been streamed."
Triple = tuple[float | None, int, str | None]
ScoreRow = tuple[float, list[Triple], list[Triple]]  # the token's, the top ones', the picked ones'


@dataclass(frozen=True)
class Presentation:
    rid: str
    sampling: SamplingParams
    text_in_logprobs: bool


class Generation:
    def __init__(self, params: GenerateRequest, presentation: Presentation, detokenizer: Detokenizer) -> None:
        self.params = params
        self.rid = presentation.rid
        self.done: asyncio.Future[Finished] = asyncio.get_running_loop().create_future()
        self.on_news: Callable[[], None] | None = None
        self.started = time.perf_counter()
        self.last_token_at = 0.0
        self.cached_tokens = 0
        self.weight_version = ""
        self._presentation = presentation
        self._detokenizer = detokenizer
        stops = tuple(presentation.sampling.stop)
        self._stop_finder = detokenizer.stop_finder(stops) if stops else None
        self._prompt_end = params.prompt[-CONTEXT_TOKENS:]
        self._outlived_weights = False  # its tokens so far are all that it will get
        self._growing: GrowingText | None = None  # once part of it has been streamed
        self._streamed_tokens = 0
        self._streamed_characters = 0
        self._streamed_end = False
        self._clear()

    def begin(self, cached_tokens: int, weight_version: str) -> None:
        if not self._outlived_weights:
            self.cached_tokens = cached_tokens
            self.weight_version = weight_version

    def restart(self) -> bool:
        """False if it cannot: part of it has been streamed, or a stop string has ended it already."""
        self._outlived_weights = self._stop is not None or self._growing is not None
        if not self._outlived_weights:
            self._clear()
        return not self._outlived_weights

    def _clear(self) -> None:
        self.tokens: list[int] = []
        self._stop: str | None = None
        self._scores: dict[bool, list[ScoreRow]] = {True: [], False: []}  # of the prompt, and of the output

    def add_token(self, token: int) -> bool:
        """True if it completes a stop string. Tokens that come before the engine has stopped are dropped."""
        if self._stop is not None or self._outlived_weights:
            return False
        self.tokens.append(token)
        if self._stop_finder:
            self._stop = self._stop_finder.completed_by_last(self._prompt_end, self.tokens)
        if self.on_news:
            self.on_news()
        return self._stop is not None

    def add_scores(self, scores: Logprobs, row: int) -> None:
        top = list(
            map(self._triple, scores.top_logprobs[row][: self.params.top_logprobs], scores.top_tokens[row])
        )
        picked = list(map(self._triple, scores.picked_logprobs[row], self.params.picked_token_ids))
        self._scores[scores.of_prompt].append((scores.logprobs[row], top, picked))

    def end(self, outcome: Finished | Exception) -> None:
        if self.done.done():  # its client may have left
            return
        if isinstance(outcome, Finished):
            self.begin(outcome.cached_tokens, outcome.weight_version)
            self.done.set_result(outcome)
        else:
            self.done.set_exception(outcome)
            self.done.exception()  # or asyncio logs it for each one that a stream did not get to
        if self.on_news:
            self.on_news()

    @property
    def failed(self) -> bool:
        return self._reason == "error"

    @property
    def has_news(self) -> bool:
        if self.done.done():
            return not self._streamed_end
        return self._stop is None and len(self.tokens) > self._streamed_tokens

    def reply(self) -> dict[str, Any]:
        tokens = self._visible_tokens
        skip_special = self._presentation.sampling.skip_special_tokens
        text = self._detokenizer.continuation(self._prompt_end, tokens, skip_special)
        return self._reply(self._until_stop(text), 0)

    def news(self, incremental: bool) -> dict[str, Any]:
        """All of it so far, or only what the last call did not give. Text once given is never taken back."""
        sampling = self._presentation.sampling
        self._streamed_end = self.done.done()
        if self._growing is None:
            self._growing = GrowingText(self._detokenizer, self._prompt_end, sampling.skip_special_tokens)
        text = self._growing.extend(self._visible_tokens, self._streamed_end)
        if self._streamed_end:
            text = self._until_stop(text)
        elif self._stop_finder:
            text = self._stop_finder.without_beginning_of_stop(text)
        reply = self._reply(
            text[self._streamed_characters * incremental :], self._streamed_tokens * incremental
        )
        self._streamed_tokens = len(self.tokens)
        self._streamed_characters = len(text)
        return reply

    @property
    def _reason(self) -> str | None:
        if not self.done.done():
            return None
        reason = self.done.result().reason
        return "stop" if self._stop is not None else "abort" if self._outlived_weights else reason

    @property
    def _visible_tokens(self) -> list[int]:
        ends_in_stop_token = self._reason == "stop" and self._stop is None
        return (
            self.tokens[:-1]
            if ends_in_stop_token and not self._presentation.sampling.no_stop_trim
            else self.tokens
        )

    def _until_stop(self, text: str) -> str:
        if self._stop is not None and (found := text.find(self._stop)) >= 0:
            return text[: found + len(self._stop) * self._presentation.sampling.no_stop_trim]
        return text

    def _reply(self, text: str, first: int) -> dict[str, Any]:
        meta: dict[str, Any] = {
            "id": self.rid,
            "finish_reason": self._finish_reason(),
            "prompt_tokens": len(self.params.prompt),
            "completion_tokens": len(self.tokens),
            "cached_tokens": self.cached_tokens,
            "weight_version": self.weight_version,
        }
        if self.done.done():
            meta["e2e_latency"] = time.perf_counter() - self.started
        if self.params.logprobs:
            start = self.params.logprob_start
            asked = self.params.prompt[start:] if start >= 0 and not first else []
            # Nothing is predicted for the first prompt token asked about.
            meta |= self._logprobs("input", asked, [None, *self._scores[True]] if asked else [])
            meta |= self._logprobs("output", self.tokens[first:], [*self._scores[False][first:]])
        return {"text": text, "output_ids": self.tokens[first:], "meta_info": meta}

    def _finish_reason(self) -> dict[str, Any] | None:
        match self._reason:
            case None:
                return None
            case "stop":
                return {"type": "stop", "matched": self._stop or self.tokens[-1]}
            case "length":
                return {"type": "length", "length": len(self.tokens)}
            case "error":
                return {"type": "abort", "message": NOT_FINITE, "status_code": 500, "err_type": "ServerError"}
        message = RELOADED if self._outlived_weights else "Aborted."
        return {"type": "abort", "message": message, "status_code": None, "err_type": None}

    def _triple(self, logprob: float | None, token: int) -> Triple:
        return logprob, token, self._detokenizer.piece(token) if self._presentation.text_in_logprobs else None

    def _logprobs(self, side: str, tokens: list[int], rows: list[ScoreRow | None]) -> dict[str, Any]:
        rows = rows[: len(tokens)]
        chosen = [self._triple(row and row[0], token) for row, token in zip(rows, tokens, strict=False)]
        found: dict[str, Any] = {f"{side}_token_logprobs": chosen}
        if self.params.top_logprobs:
            found[f"{side}_top_logprobs"] = [row and row[1] for row in rows]
        if self.params.picked_token_ids:
            found[f"{side}_token_ids_logprobs"] = [row and row[2] for row in rows]
        return found
