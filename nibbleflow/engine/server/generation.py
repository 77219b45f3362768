"""One prompt's way through the engine: from a checked order to the reply."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from nibbleflow.engine.messages import Finished, Generate, Scores
from nibbleflow.engine.server.schema import SamplingParams
from nibbleflow.engine.server.text import CONTEXT_TOKENS, Detokenizer

NOT_FINITE = "The model produced logits that are NaN or infinite."
ScoreRow = tuple[float, list[tuple[float, int]], list[float]]  # the token's, the top ones', the picked ones'


@dataclass(frozen=True)
class Presentation:
    rid: str
    sampling: SamplingParams
    text_in_logprobs: bool


class Generation:
    def __init__(self, order: Generate, presentation: Presentation, detokenizer: Detokenizer) -> None:
        self.order, self.rid = order, presentation.rid
        self.done: asyncio.Future[Finished] = asyncio.get_running_loop().create_future()
        self._presentation, self._detokenizer = presentation, detokenizer
        stops = tuple(presentation.sampling.stop)
        self._stop_finder = detokenizer.stop_finder(stops) if stops else None
        self._prompt_end, self._started = order.prompt[-CONTEXT_TOKENS:], time.perf_counter()
        self._stopped_on: str | None = None
        self._clear()

    def restart(self, old_weight_version: str) -> None:
        """The engine does not know of stop strings, so it may restart an answer that is already whole."""
        if self._stop is None:
            self._clear()
        else:
            self._stopped_on = self._stopped_on or old_weight_version

    def _clear(self) -> None:
        self._tokens: list[int] = []
        self._stop: str | None = None
        self._scores: dict[bool, list[ScoreRow]] = {True: [], False: []}  # of the prompt, and of the output

    def add_token(self, token: int) -> bool:
        """True if it completes a stop string. Tokens that come before the engine has stopped are dropped."""
        if self._stop is not None:
            return False
        self._tokens.append(token)
        if self._stop_finder:
            self._stop = self._stop_finder.completed_by_last(self._prompt_end, self._tokens)
        return self._stop is not None

    def add_scores(self, scores: Scores, row: int) -> None:
        top = list(
            zip(scores.top_logprobs[row][: self.order.top_logprobs], scores.top_tokens[row], strict=False)
        )
        picked = list(scores.picked_logprobs[row][: len(self.order.picked_token_ids)])
        self._scores[scores.of_prompt].append((scores.logprobs[row], top, picked))

    def reply(self) -> dict[str, Any]:
        finished = self.done.result()
        meta = {
            "id": self.rid,
            "finish_reason": self._finish_reason(finished.reason),
            "prompt_tokens": len(self.order.prompt),
            "completion_tokens": len(self._tokens),
            "cached_tokens": finished.cached_tokens,
            "weight_version": self._stopped_on or finished.weight_version,
            "e2e_latency": time.perf_counter() - self._started,
        }
        if self.order.logprobs:
            start = self.order.logprob_start
            meta |= self._logprobs("input", self.order.prompt[start:] if start >= 0 else [], of_prompt=True)
            meta |= self._logprobs("output", self._tokens, of_prompt=False)
        return {"text": self._text(finished.reason), "output_ids": self._tokens, "meta_info": meta}

    @property
    def failed(self) -> bool:
        return self._stop is None and self.done.result().reason == "error"

    def _finish_reason(self, reason: str) -> dict[str, Any]:
        if self._stop is not None or reason == "stop":
            return {"type": "stop", "matched": self._stop or self._tokens[-1]}
        if reason == "length":
            return {"type": "length", "length": len(self._tokens)}
        return {"type": "abort", "message": "Aborted.", "status_code": None, "err_type": None}

    def _text(self, reason: str) -> str:
        sampling, tokens = self._presentation.sampling, self._tokens
        if reason == "stop" and self._stop is None and not sampling.no_stop_trim:
            tokens = tokens[:-1]
        text = self._detokenizer.continuation(self._prompt_end, tokens, sampling.skip_special_tokens)
        if self._stop is not None and (found := text.find(self._stop)) >= 0:
            return text[: found + len(self._stop) * sampling.no_stop_trim]
        return text

    def _logprobs(self, side: str, tokens: list[int], of_prompt: bool) -> dict[str, Any]:
        def triple(logprob: float | None, token: int) -> tuple[float | None, int, str | None]:
            return (
                logprob,
                token,
                self._detokenizer.piece(token) if self._presentation.text_in_logprobs else None,
            )

        # Nothing is predicted for the first prompt token asked about.
        rows: list[ScoreRow | None] = [*[None] * of_prompt, *self._scores[of_prompt]][: len(tokens)]
        found: dict[str, Any] = {
            f"{side}_token_logprobs": [
                triple(row and row[0], t) for row, t in zip(rows, tokens, strict=False)
            ]
        }
        if self.order.top_logprobs:
            found[f"{side}_top_logprobs"] = [row and [triple(*pair) for pair in row[1]] for row in rows]
        if picked := self.order.picked_token_ids:
            found[f"{side}_token_ids_logprobs"] = [row and list(map(triple, row[2], picked)) for row in rows]
        return found
