"""From hidden states to tokens and log-probabilities, without waiting for the device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from nibbleflow.engine.adjustments import Adjustments
from nibbleflow.engine.batch import Batch, SamplingBatch
from nibbleflow.engine.messages import GenerateRequest, Logprobs
from nibbleflow.kernels.sampling import penalize, truncate
from nibbleflow.kernels.suite import Kernels
from nibbleflow.kernels.upload import Uploader

ROWS_AT_ONCE = 256  # bounds the memory of work that copies or sorts the logits
LEAST_LOGPROB = -1e30  # for a banned token, since JSON has no infinity


class PendingScores(NamedTuple):
    ids: list[int]
    of_prompt: bool
    tensors: list[torch.Tensor]

    def message(self) -> Logprobs:
        return Logprobs(self.ids, self.of_prompt, *(tensor.tolist() for tensor in self.tensors))


class Sampler:
    def __init__(
        self,
        logits: Callable[[torch.Tensor], torch.Tensor],
        kernels: Kernels,
        device: torch.device,
        rows: int,
    ) -> None:
        self._logits = logits
        self._kernels = kernels
        self._device = device
        self._uploader = Uploader(device, 4 * rows + 16)
        self._tokens = torch.zeros(rows, dtype=torch.int32, device=device)

    def resolve(self, tokens: torch.Tensor) -> torch.Tensor:
        """A negative token names a row of the step before, whose result the host has not seen yet."""
        return tokens.where(tokens >= 0, self._tokens.index_select(0, (~tokens).clamp_(min=0)).clamp_(min=0))

    def run(self, batch: Batch, hidden: torch.Tensor) -> tuple[torch.Tensor, list[PendingScores]]:
        """The results are on the host once the device has caught up."""
        scores = []
        sampling = batch.sampling
        for params, first_row, targets in batch.prompt_scorings:
            for start in range(0, len(targets), ROWS_AT_ONCE):
                chunk = self._send(targets[start : start + ROWS_AT_ONCE])
                logits = self._logits(hidden[first_row + start :][: len(chunk)])
                scores.append(self._score(logits, chunk, [params] * len(chunk), of_prompt=True))
        tokens = self._tokens[: len(sampling.rows)]
        if len(tokens):
            rows, temperatures, keys = self._uploader.send(
                [sampling.rows, sampling.temperatures, sampling.keys]
            )
            all_decoding = batch.inputs.decoding == len(batch.inputs.tokens)
            logits = self._logits(hidden[: len(tokens)] if all_decoding else hidden[rows])
            if sampling.adjustments:
                self._adjust(logits, sampling.adjustments)
            self._kernels.sample(self._truncated(logits, temperatures, sampling), temperatures, keys, tokens)
            for start in range(0, len(sampling.scored), ROWS_AT_ONCE):
                some = slice(start, start + ROWS_AT_ONCE)
                rows = self._send(sampling.scored[some])
                requests = sampling.scored_requests[some]
                divisors = [
                    1 if params.before_temperature else params.temperature or 1 for params in requests
                ]
                scaled = logits[rows] / self._send(np.array(divisors, np.float32))[:, None]
                scores.append(self._score(scaled, tokens[rows], requests, of_prompt=False))
        return tokens.to("cpu", non_blocking=True, copy=True), scores

    def _adjust(self, logits: torch.Tensor, adjustments: Adjustments) -> None:
        if len(adjustments.penalized.rows):
            rows, tokens, penalties = map(self._send, adjustments.penalized)
            penalize(logits, rows, self.resolve(tokens), penalties)
        for cells in (adjustments.biased, adjustments.banned):
            if len(cells.rows):
                rows, tokens, values = map(self._send, cells)
                logits[rows, tokens] += values

    def _truncated(
        self, logits: torch.Tensor, temperatures: torch.Tensor, sampling: SamplingBatch
    ) -> torch.Tensor:
        if len(sampling.truncated) and len(sampling.scored):
            logits = logits.clone()  # log-probabilities are those before truncation
        for start in range(0, len(sampling.truncated), ROWS_AT_ONCE):
            rows, *rules = (
                self._send(a[start : start + ROWS_AT_ONCE])
                for a in (sampling.truncated, *sampling.truncation)
            )
            logits[rows] = truncate(logits[rows], temperatures[rows], *rules)
        return logits

    def _score(
        self, logits: torch.Tensor, tokens: torch.Tensor, requests: Sequence[GenerateRequest], of_prompt: bool
    ) -> PendingScores:
        logprobs = self._kernels.log_softmax(logits).clamp_(min=LEAST_LOGPROB)
        picked = np.zeros((len(requests), max(len(params.picked_token_ids) for params in requests)), np.int64)
        for row, params in enumerate(requests if picked.size else ()):
            picked[row, : len(params.picked_token_ids)] = params.picked_token_ids
        results = [
            logprobs.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0],
            *logprobs.topk(max(params.top_logprobs for params in requests), dim=1),
            logprobs.gather(1, self._send(picked)),
        ]
        ids = [params.id for params in requests]
        return PendingScores(ids, of_prompt, [result.to("cpu", non_blocking=True) for result in results])

    def _send(self, array: NDArray[Any]) -> torch.Tensor:
        host = torch.from_numpy(array)
        return host.pin_memory().to(self._device, non_blocking=True) if self._device.type == "cuda" else host
