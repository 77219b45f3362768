"""Runs steps on the device, under CUDA graphs unless they hold many prompt tokens."""

import gc
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from nibbleflow.engine.batch import Batch, Inputs, SamplingBatch, all_decoding, as_lists, scratch_inputs
from nibbleflow.engine.layers.decoder import Decoder, ForwardBatch
from nibbleflow.engine.messages import Logprobs
from nibbleflow.engine.sampler import PendingScores, Sampler
from nibbleflow.engine.scheduler import SchedulerLimits
from nibbleflow.errors import NibbleflowError
from nibbleflow.kernels.attention.interface import Attention
from nibbleflow.kernels.rope import LayerCache
from nibbleflow.kernels.upload import Ints, Uploader, padded

GRAPHED_PROMPT_TOKENS = 512  # with more, attention made for prompts relative_scales more than a graph saves


def graph_sizes(largest: int) -> list[int]:
    """Steps grow with the size, so that padding stays near a twentieth of a large batch."""
    sizes = [1, 2, 4, 6, 8, 16, 24, 32, 48]
    sizes += [*range(64, 512, 32), *range(512, 1536, 64), *range(1536, largest, 128)]
    return [*(size for size in sizes if size < largest), largest]


@contextmanager
def _no_collection() -> Iterator[None]:
    """Garbage may hold another engine's graphs, and freeing one spoils a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class RunningStep(NamedTuple):
    sampling: SamplingBatch
    tokens: torch.Tensor
    scores: list[PendingScores]
    done: torch.cuda.Event | None

    @property
    def finished(self) -> bool:
        return self.done is not None and self.done.query()

    def wait(self) -> tuple[Ints, list[Logprobs]]:
        if self.done:
            self.done.synchronize()
        return self.tokens.numpy(), [scores.message() for scores in self.scores]


class Runner:
    def __init__(
        self, model: Decoder, attention: Attention, caches: Sequence[LayerCache], limits: SchedulerLimits
    ) -> None:
        self.model = model
        self._attention = attention
        self._caches = caches
        self._device = model.embedding.device
        self._sampler = Sampler(self._logits, model.kernels, self._device, limits.running)
        self._uploader = Uploader(self._device, 3 * (limits.running + limits.prefill_tokens + 32))
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        self.graph_sizes: list[int] = []

    def launch(self, batch: Batch) -> RunningStep:
        tokens, scores = self._sampler.run(batch, self.hidden_states(batch.inputs))
        done = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
        return RunningStep(batch.sampling, tokens, scores, done)

    def hidden_states(self, inputs: Inputs) -> torch.Tensor:
        """There may be padding rows after the real ones."""
        if announce := self.model.ranks.announce:
            announce("step", inputs=as_lists(inputs))
        size = bisect_left(self.graph_sizes, len(inputs.tokens))
        prompted = len(inputs.tokens) - inputs.decoding
        if prompted > GRAPHED_PROMPT_TOKENS or size == len(self.graph_sizes):
            return self._forward(self._upload(inputs, inputs.decoding))
        self._upload(all_decoding(inputs) if prompted else inputs, self.graph_sizes[size])
        graph, hidden = self._graphs[self.graph_sizes[size]]
        graph.replay()
        return hidden

    def join_logits(self, rows: int) -> None:
        """A follower's side of `_logits`."""
        self._logits(self.model.embedding.new_empty(rows, self.model.embedding.shape[1]))

    def _logits(self, hidden: torch.Tensor) -> torch.Tensor:
        if announce := self.model.ranks.announce:
            announce("logits", rows=len(hidden))
        return self.model.logits(self.model.ranks.broadcast(hidden))

    def canary(self) -> None:
        """Decodes one token the way a request would."""
        if not self._logits(self.hidden_states(scratch_inputs(1))[:1]).isfinite().all():
            raise NibbleflowError("These weights give logits that are NaN or infinite.")

    def capture(self, sizes: Sequence[int]) -> None:
        pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()
        abridged = self.model.abridged()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), _no_collection():
            for size in sorted(sizes, reverse=True):  # smaller graphs then reuse the largest one's memory
                step = self._upload(scratch_inputs(size), size)
                graph = torch.cuda.CUDAGraph()
                self.model.ranks.broadcast(step.tokens)  # NCCL connects at a collective's first use
                abridged.hidden_states(step, self._caches[: len(abridged.layers)])  # compiles for this size
                graph.capture_begin(pool, "thread_local")  # other threads, such as NCCL's, go on using CUDA
                hidden = self._forward(step)
                graph.capture_end()
                self._graphs[size] = (graph, hidden)
        stream.synchronize()
        self.graph_sizes = sorted(sizes)

    def _upload(self, inputs: Inputs, rows: int) -> ForwardBatch:
        length = len(inputs.tokens) + rows - inputs.decoding
        arrays = [padded(array, length) for array in (inputs.tokens, inputs.positions, inputs.cache_slots)]
        tokens, positions, cache_slots, real_rows = self._uploader.send(
            [*arrays, np.array([len(inputs.tokens)])]
        )
        return ForwardBatch(
            tokens, positions, cache_slots, real_rows, self._attention.prepare(inputs.attention, rows)
        )

    def _forward(self, step: ForwardBatch) -> torch.Tensor:
        tokens = self.model.ranks.broadcast(self._sampler.resolve(step.tokens))
        return self.model.hidden_states(step._replace(tokens=tokens), self._caches)
