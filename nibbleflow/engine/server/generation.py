"""Collects one generation's tokens and log-probabilities, and formats them as /generate replies."""

import asyncio
import base64
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nibbleflow.engine.messages import GenerateRequest, LogprobOutputs, RequestFinished
from nibbleflow.engine.server.detokenizer import CONTEXT_TOKENS, Detokenizer, IncrementalDetokenizer
from nibbleflow.engine.server.schema import SamplingParams

FAILURES = {  # by the reason for which the worker ended a request
    "error": "The model produced logits that are NaN or infinite.",
    "out_of_memory": "The device has too little memory for this request.",
}
WEIGHTS_REPLACED = "The weights were replaced after part of this answer had been streamed."
ROWS_FREED_AT_ONCE = 64
TokenLogprob = tuple[float | None, int, str | None]  # the log-probability, the token id, the token's text
# One position's log-probabilities: of its token, of the top tokens, and of those in token_ids_logprob.
# It is tuples throughout, because the garbage collector would walk millions of lists.
LogprobRow = tuple[float, tuple[TokenLogprob, ...], tuple[TokenLogprob, ...]]


@dataclass(frozen=True)
class OutputOptions:
    """What the front process needs to format a generation's replies."""

    rid: str
    sampling: SamplingParams
    text_in_logprobs: bool
    routed_row_entries: int = 0  # the experts of one token in all layers


class Generation:
    """The front process's state of one sample of one prompt."""

    def __init__(self, request: GenerateRequest, options: OutputOptions, detokenizer: Detokenizer) -> None:
        self.request = request
        self.rid = options.rid
        self.done: asyncio.Future[RequestFinished] = asyncio.get_running_loop().create_future()
        self.on_update: Callable[[], None] | None = None  # called at each new token, and at the end
        self.arrived_at = time.perf_counter()
        self.last_token_at = 0.0
        self.cached_tokens = 0
        self.weight_version = ""
        self._options = options
        self._detokenizer = detokenizer
        stops = tuple(options.sampling.stop)
        self._stop_checker = detokenizer.stop_checker(stops) if stops else None
        self._prompt_tail = request.prompt[-CONTEXT_TOKENS:]
        self._ended_by_reload = False  # its tokens so far are all that it will get
        self._stream_text: IncrementalDetokenizer | None = None  # set once part of it has been streamed
        self._num_streamed_tokens = 0
        self._num_streamed_characters = 0
        self._has_streamed_end = False
        self._clear_output()

    def begin(self, cached_tokens: int, weight_version: str) -> None:
        """Record the prefix cache's hits, and which weights produce the output."""
        if not self._ended_by_reload:
            self.cached_tokens = cached_tokens
            self.weight_version = weight_version

    def restart(self) -> bool:
        """Discard the output so far, because its weights were replaced.

        Return False if that is too late: part of it has been streamed, or a stop string has ended it.
        """
        self._ended_by_reload = self._matched_stop is not None or self._stream_text is not None
        if not self._ended_by_reload:
            self._clear_output()
        return not self._ended_by_reload

    def _clear_output(self) -> None:
        self.tokens = array("i")  # millions of objects would take long to collect and to free
        self._matched_stop: str | None = None
        self._prompt_logprobs: list[LogprobRow] = []
        self._output_logprobs: list[LogprobRow] = []

    def add_token(self, token: int) -> bool:
        """Append a token, and return whether it completes a stop string.

        The worker learns of a stop string late, and the tokens that it sends until then are dropped.
        """
        if self._matched_stop is not None or self._ended_by_reload:
            return False
        self.tokens.append(token)
        if self._stop_checker:
            self._matched_stop = self._stop_checker.find_completed_stop(self._prompt_tail, self.tokens)
        if self.on_update:
            self.on_update()
        return self._matched_stop is not None

    def add_logprobs(self, message: LogprobOutputs, row: int) -> None:
        """Append one row of the worker's message, trimmed to what this request asked for."""
        top_logprobs = message.top_logprobs[row][: self.request.top_logprobs]
        top = tuple(map(self._token_logprob, top_logprobs, message.top_tokens[row]))
        picked = tuple(map(self._token_logprob, message.picked_logprobs[row], self.request.picked_token_ids))
        rows = self._prompt_logprobs if message.of_prompt else self._output_logprobs
        rows.append((message.logprobs[row], top, picked))

    def discard_some_logprobs(self) -> bool:
        """Free a few positions' log-probabilities after the reply. Return whether any are left."""
        del self._prompt_logprobs[-ROWS_FREED_AT_ONCE:]
        del self._output_logprobs[-ROWS_FREED_AT_ONCE:]
        return bool(self._prompt_logprobs or self._output_logprobs)

    def end(self, outcome: RequestFinished | Exception) -> None:
        """Resolve `done` with the worker's last message, or with an error."""
        if self.done.done():  # its client may have left
            return
        if isinstance(outcome, RequestFinished):
            self.begin(outcome.cached_tokens, outcome.weight_version)
            self.done.set_result(outcome)
        else:
            self.done.set_exception(outcome)
            self.done.exception()  # or asyncio logs it for each one that a stream did not get to
        if self.on_update:
            self.on_update()

    @property
    def failure(self) -> str | None:
        """Why the worker could not finish it, if that is so."""
        return FAILURES.get(self._finish_type or "")

    @property
    def num_logprob_entries(self) -> int:
        """How many log-probabilities it holds."""
        num_rows = len(self._prompt_logprobs) + len(self._output_logprobs)
        return num_rows * (1 + self.request.top_logprobs + len(self.request.picked_token_ids))

    @property
    def has_chunk(self) -> bool:
        """Whether `next_chunk` has anything new to stream."""
        if self.done.done():
            return not self._has_streamed_end
        return self._matched_stop is None and len(self.tokens) > self._num_streamed_tokens

    def reply(self) -> dict[str, Any]:
        """Build the reply of a finished generation that is not streamed."""
        tokens = self._visible_tokens
        skip_special = self._options.sampling.skip_special_tokens
        text = self._detokenizer.continuation(self._prompt_tail, tokens, skip_special)
        return self._build_reply(self._trim_at_stop(text), 0)

    def next_chunk(self, incremental: bool) -> dict[str, Any]:
        """Build a stream's next reply: the whole output so far, or with `incremental` only what is new.

        Text that has been streamed is never taken back.
        """
        self._has_streamed_end = self.done.done()
        if self._stream_text is None:
            skip_special = self._options.sampling.skip_special_tokens
            self._stream_text = IncrementalDetokenizer(self._detokenizer, self._prompt_tail, skip_special)
        text = self._stream_text.update(self._visible_tokens, self._has_streamed_end)
        if self._has_streamed_end:
            text = self._trim_at_stop(text)
        elif self._stop_checker:
            text = self._stop_checker.trim_partial_stop(text)
        if incremental:
            reply = self._build_reply(text[self._num_streamed_characters :], self._num_streamed_tokens)
        else:
            reply = self._build_reply(text, 0)
        self._num_streamed_tokens = len(self.tokens)
        self._num_streamed_characters = len(text)
        return reply

    @property
    def _finish_type(self) -> str | None:
        """Why it ended: stop, length, abort or error. This raises the error if the engine went down."""
        if not self.done.done():
            return None
        worker_reason = self.done.result().reason
        if self._matched_stop is not None:
            return "stop"
        if self._ended_by_reload:
            return "abort"
        return worker_reason

    @property
    def _visible_tokens(self) -> Sequence[int]:
        """The tokens whose text is returned, which leaves out a final stop token."""
        ends_in_stop_token = self._finish_type == "stop" and self._matched_stop is None
        if ends_in_stop_token and not self._options.sampling.no_stop_trim:
            return self.tokens[:-1]
        return self.tokens

    def _trim_at_stop(self, text: str) -> str:
        if self._matched_stop is None:
            return text
        end = text.find(self._matched_stop)
        if end < 0:
            return text
        if self._options.sampling.no_stop_trim:
            end += len(self._matched_stop)
        return text[:end]

    def _build_reply(self, text: str, token_offset: int) -> dict[str, Any]:
        """Build a reply that holds `text`, and the output tokens from `token_offset` on."""
        meta: dict[str, Any] = {
            "id": self.rid,
            "finish_reason": self._finish_reason(),
            "prompt_tokens": len(self.request.prompt),
            "completion_tokens": len(self.tokens),
            "cached_tokens": self.cached_tokens,
            "weight_version": self.weight_version,
        }
        if self.done.done():
            meta["e2e_latency"] = time.perf_counter() - self.arrived_at
            meta |= self._routed_experts_field() | self._speculation_fields()
        output_ids = self.tokens[token_offset:].tolist()
        if self.request.logprobs:
            start = self.request.logprob_start
            input_ids = self.request.prompt[start:] if start >= 0 and token_offset == 0 else []
            # Nothing is predicted for the first prompt token asked about.
            input_rows = [None, *self._prompt_logprobs] if input_ids else []
            meta |= self._logprob_fields("input", input_ids, input_rows)
            meta |= self._logprob_fields("output", output_ids, self._output_logprobs[token_offset:])
        return {"text": text, "output_ids": output_ids, "meta_info": meta}

    def _speculation_fields(self) -> dict[str, float]:
        """Return SGLang's counts of drafts, if the generation had any."""
        finished = self.done.result()
        if not finished.num_verifications:
            return {}
        return {
            "spec_verify_ct": finished.num_verifications,
            "spec_num_proposed_drafts": finished.num_drafts,
            "spec_num_correct_drafts": finished.num_correct_drafts,
            "spec_accept_rate": finished.num_correct_drafts / finished.num_drafts,
            "spec_accept_length": 1 + finished.num_correct_drafts / finished.num_verifications,
        }

    def _routed_experts_field(self) -> dict[str, str]:
        """Report the experts of every token but the last, unless an abort has left some of them unknown."""
        encoded = self.done.result().routed_experts
        start = self.request.routed_experts_start
        if encoded is None or start is None or self._ended_by_reload:
            return {}
        num_rows = max(0, len(self.request.prompt) + len(self.tokens) - 1 - start)
        num_bytes = 4 * num_rows * self._options.routed_row_entries
        rows = base64.b64decode(encoded)[:num_bytes]  # the worker may have run past a stop string
        return {"routed_experts": base64.b64encode(rows).decode()} if len(rows) == num_bytes else {}

    def _finish_reason(self) -> dict[str, Any] | None:
        match self._finish_type:
            case None:
                return None
            case "stop":
                return {"type": "stop", "matched": self._matched_stop or self.tokens[-1]}
            case "length":
                return {"type": "length", "length": len(self.tokens)}
            case reason if reason in FAILURES:
                return {
                    "type": "abort",
                    "message": self.failure,
                    "status_code": 500,
                    "err_type": "ServerError",
                }
        message = WEIGHTS_REPLACED if self._ended_by_reload else "Aborted."
        return {"type": "abort", "message": message, "status_code": None, "err_type": None}

    def _token_logprob(self, logprob: float | None, token: int) -> TokenLogprob:
        text = self._detokenizer.token_text(token) if self._options.text_in_logprobs else None
        return logprob, token, text

    def _logprob_fields(
        self, prefix: str, tokens: list[int], rows: Sequence[LogprobRow | None]
    ) -> dict[str, Any]:
        """Build the log-probability fields of meta_info whose names begin with "input" or "output"."""
        rows = rows[: len(tokens)]
        token_logprobs = [
            self._token_logprob(row[0] if row else None, token)
            for row, token in zip(rows, tokens, strict=False)
        ]
        fields: dict[str, Any] = {f"{prefix}_token_logprobs": token_logprobs}
        if self.request.top_logprobs:
            fields[f"{prefix}_top_logprobs"] = [row[1] if row else None for row in rows]
        if self.request.picked_token_ids:
            fields[f"{prefix}_token_ids_logprobs"] = [row[2] if row else None for row in rows]
        return fields
