"""Turns hidden states into tokens and log-probabilities, without waiting for the device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from nibbleflow.engine.adjustments import LogitAdjustments
from nibbleflow.engine.batch import PromptLogprobsChunk, SamplingBatch
from nibbleflow.engine.messages import GenerateRequest, LogprobOutputs
from nibbleflow.kernels.sampling import apply_penalties, apply_top_k_top_p_min_p
from nibbleflow.kernels.suite import Kernels
from nibbleflow.kernels.upload import IntArray, Uploader

CHUNK_ROWS = 256  # bounds the memory of work that copies or sorts the logits
MIN_LOGPROB = -1e30  # for a banned token, since JSON has no infinity


class PendingLogprobs(NamedTuple):
    """Log-probabilities on their way to the host."""

    request_ids: list[int]
    of_prompt: bool
    logprobs: torch.Tensor  # [rows]
    top_logprobs: torch.Tensor  # [rows, k]
    top_token_ids: torch.Tensor  # [rows, k]
    picked_logprobs: torch.Tensor  # [rows, the most `picked_token_ids` of any request]

    def to_message(self) -> LogprobOutputs:
        """Build the message for the front process. The step must have finished."""
        return LogprobOutputs(
            self.request_ids,
            self.of_prompt,
            self.logprobs.tolist(),
            self.top_logprobs.tolist(),
            self.top_token_ids.tolist(),
            self.picked_logprobs.tolist(),
        )


class Sampler:
    """Samples a step's tokens, and keeps them on the device for the next step to read."""

    def __init__(
        self,
        compute_logits: Callable[[torch.Tensor], torch.Tensor],
        kernels: Kernels,
        device: torch.device,
        max_rows: int,
    ) -> None:
        self._compute_logits = compute_logits
        self._kernels = kernels
        self._device = device
        self._uploader = Uploader(device, 4 * max_rows + 16)
        self._sampled_ids = torch.zeros(max_rows, dtype=torch.int32, device=device)

    def resolve_placeholders(self, token_ids: torch.Tensor) -> torch.Tensor:
        """Replace each placeholder -1 - i with the token that row i sampled in the step before."""
        is_known = token_ids >= 0
        sampled_ids = self._sampled_ids.index_select(0, (~token_ids).clamp_(min=0)).clamp_(min=0)
        return token_ids.where(is_known, sampled_ids)

    def forward(
        self,
        sampling: SamplingBatch,
        prompt_logprobs: Sequence[PromptLogprobsChunk],
        hidden_states: torch.Tensor,
        decode_only: bool,
    ) -> tuple[torch.Tensor, list[PendingLogprobs]]:
        """Return the sampled tokens and the log-probabilities, which are valid once the device catches up.

        With `decode_only`, the rows to sample from are the first ones, in order.
        """
        logprobs = []
        for params, first_row, target_ids in prompt_logprobs:
            for start in range(0, len(target_ids), CHUNK_ROWS):
                targets = self.to_device(target_ids[start : start + CHUNK_ROWS])
                logits = self._compute_logits(hidden_states[first_row + start :][: len(targets)])
                requests = [params] * len(targets)
                logprobs.append(
                    self._gather_logprobs(logits, np.arange(len(targets)), targets, requests, of_prompt=True)
                )

        sampled_ids = self._sampled_ids[: len(sampling.logits_indices)]
        if len(sampled_ids):
            logits_indices, temperatures, noise_keys = self._uploader.send(
                [sampling.logits_indices, sampling.temperatures, sampling.noise_keys]
            )
            if decode_only:
                logits = self._compute_logits(hidden_states[: len(sampled_ids)])
            else:
                logits = self._compute_logits(hidden_states[logits_indices])
            if sampling.adjustments:
                self._apply_adjustments(logits, sampling.adjustments)
            # Not named, so that a copy of the logits is freed before the log-probabilities are computed.
            self._kernels.sample(
                self._truncate(logits, temperatures, sampling), temperatures, noise_keys, sampled_ids
            )
            for start in range(0, len(sampling.logprob_rows), CHUNK_ROWS):
                chunk = slice(start, start + CHUNK_ROWS)
                rows = sampling.logprob_rows[chunk]
                requests = sampling.logprob_requests[chunk]
                logprobs.append(self._gather_logprobs(logits, rows, sampled_ids, requests, of_prompt=False))
        return sampled_ids.to("cpu", non_blocking=True, copy=True), logprobs

    def guess(
        self, hidden_states: torch.Tensor, temperatures: NDArray[np.float32], keys: IntArray
    ) -> IntArray:
        """Sample drafts, and wait for them. Logits that are not finite give the token 0."""
        token_ids = self._sampled_ids.new_empty(len(hidden_states))
        logits = self._compute_logits(hidden_states)
        self._kernels.sample(logits, self.to_device(temperatures), self.to_device(keys), token_ids)
        return token_ids.clamp_(min=0).cpu().numpy()

    def _apply_adjustments(self, logits: torch.Tensor, adjustments: LogitAdjustments) -> None:
        """Apply penalties, biases and bans to the logits, in place."""
        if len(adjustments.penalized.rows):
            rows, token_ids, penalties = map(self.to_device, adjustments.penalized)
            apply_penalties(logits, rows, self.resolve_placeholders(token_ids), penalties)
        for entries in (adjustments.biased, adjustments.banned):
            if len(entries.rows):
                rows, token_ids, values = map(self.to_device, entries)
                logits[rows, token_ids] += values

    def _truncate(
        self, logits: torch.Tensor, temperatures: torch.Tensor, sampling: SamplingBatch
    ) -> torch.Tensor:
        """Apply top-k, top-p and min-p, in place unless the step also returns log-probabilities."""
        if len(sampling.truncated_rows) and len(sampling.logprob_rows):
            logits = logits.clone()  # log-probabilities are those before truncation
        for start in range(0, len(sampling.truncated_rows), CHUNK_ROWS):
            chunk = slice(start, start + CHUNK_ROWS)
            rows = self.to_device(sampling.truncated_rows[chunk])
            top_k = self.to_device(sampling.top_k[chunk])
            top_p = self.to_device(sampling.top_p[chunk])
            min_p = self.to_device(sampling.min_p[chunk])
            logits[rows] = apply_top_k_top_p_min_p(logits[rows], temperatures[rows], top_k, top_p, min_p)
        return logits

    def _gather_logprobs(
        self,
        logits: torch.Tensor,
        host_rows: IntArray,
        token_ids: torch.Tensor,
        requests: Sequence[GenerateRequest],
        of_prompt: bool,
    ) -> PendingLogprobs:
        """Gather each row's log-probabilities: of its token, its likeliest tokens and its picked tokens."""
        rows = self.to_device(host_rows)
        divisors = [1 if of_prompt or each.before_temperature else each.temperature or 1 for each in requests]
        temperatures = self.to_device(np.array(divisors, np.float32))
        largest, log_sums = self._kernels.log_normalizers(logits, rows, temperatures).split(1, dim=1)

        def to_host_logprobs(chosen: torch.Tensor) -> torch.Tensor:
            logprobs = (chosen - largest).div_(temperatures[:, None]).sub_(log_sums).clamp_(min=MIN_LOGPROB)
            return logprobs.to("cpu", non_blocking=True)

        token_logprobs = to_host_logprobs(logits[rows, token_ids[rows].clamp_(min=0)][:, None])[:, 0]
        top_logprobs = top_token_ids = picked_logprobs = torch.empty(len(requests), 0)
        if max_top := max(params.top_logprobs for params in requests):
            top_logits, top_ids = logits[rows].topk(max_top, dim=1)
            top_logprobs = to_host_logprobs(top_logits)
            top_token_ids = top_ids.to("cpu", non_blocking=True)
        if max_picked := max(len(params.picked_token_ids) for params in requests):
            picked_ids = np.zeros((len(requests), max_picked), np.int64)
            for row, params in enumerate(requests):
                picked_ids[row, : len(params.picked_token_ids)] = params.picked_token_ids
            picked_logprobs = to_host_logprobs(logits[rows[:, None], self.to_device(picked_ids)])
        request_ids = [params.id for params in requests]
        return PendingLogprobs(
            request_ids, of_prompt, token_logprobs, top_logprobs, top_token_ids, picked_logprobs
        )

    def to_device(self, array: NDArray[Any]) -> torch.Tensor:
        """Copy an array to the device, without waiting."""
        host = torch.from_numpy(array)
        return host.pin_memory().to(self._device, non_blocking=True) if self._device.type == "cuda" else host
