"""Runs steps on the device, under CUDA graphs unless they hold many prefill tokens."""

import gc
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from nibbleflow.engine.batch import (
    Batch,
    ModelInputs,
    SamplingBatch,
    as_decode_only,
    as_lists,
    dummy_inputs,
    list_runs,
)
from nibbleflow.engine.layers.decoder import Decoder
from nibbleflow.engine.layers.forward_batch import ForwardBatch
from nibbleflow.engine.layers.mtp import MtpLayer
from nibbleflow.engine.messages import LogprobOutputs
from nibbleflow.engine.routed_experts import RoutedExperts
from nibbleflow.engine.sampler import PendingLogprobs, Sampler
from nibbleflow.engine.scheduler import SchedulerLimits
from nibbleflow.engine.speculation.mtp import MtpDrafter
from nibbleflow.errors import NibbleflowError
from nibbleflow.kernels.attention.interface import Attention
from nibbleflow.kernels.delta_net import RUN_FIELDS, LayerState, Runs
from nibbleflow.kernels.rope import LayerCache
from nibbleflow.kernels.upload import IntArray, Uploader, padded
from nibbleflow.models.caches import AttentionShape

MAX_GRAPH_PREFILL_TOKENS = 512  # with more, the prefill attention kernel gains more than a graph saves
NO_RUNS = np.zeros((1, RUN_FIELDS), np.int32)


def capture_sizes(max_size: int) -> list[int]:
    """List the batch sizes to capture CUDA graphs for.

    The gaps grow with the size, so that padding stays near a twentieth of a large batch.
    """
    sizes = [1, 2, 4, 6, 8, 16, 24, 32, 48]
    sizes += range(64, 512, 32)
    sizes += range(512, 1536, 64)
    sizes += range(1536, max_size, 128)
    return [size for size in sizes if size < max_size] + [max_size]


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """Disable garbage collection. Garbage may hold another engine's graphs; freeing one spoils a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class RunningStep(NamedTuple):
    """A step that has been launched. Its tensors are valid once the device reaches `done_event`."""

    sampling: SamplingBatch
    sampled_ids: torch.Tensor
    logprobs: list[PendingLogprobs]
    done_event: torch.cuda.Event | None  # None on a CPU

    @property
    def finished(self) -> bool:
        """Whether the GPU has finished the step. It is always false on a CPU."""
        return self.done_event is not None and self.done_event.query()

    def wait(self) -> tuple[IntArray, list[LogprobOutputs]]:
        """Wait for the device, and return the sampled tokens and the log-probabilities."""
        if self.done_event:
            self.done_event.synchronize()
        return self.sampled_ids.numpy(), [pending.to_message() for pending in self.logprobs]


class ModelRunner:
    """The model runner: uploads a step's inputs, runs the forward pass and samples."""

    def __init__(
        self,
        model: Decoder,
        attention: Mapping[AttentionShape, Attention],
        kv_caches: Mapping[int, LayerCache],
        states: Mapping[int, LayerState],
        limits: SchedulerLimits,
        routed_experts: RoutedExperts | None,
    ) -> None:
        self.model = model
        self.routed_experts = routed_experts
        self._attention = attention
        self._kv_caches = kv_caches
        self._states = states
        self._device = model.embedding.device
        self._sampler = Sampler(self._compute_logits, model.kernels, self._device, limits.max_sampled_rows)
        max_tokens = limits.max_sampled_rows + limits.max_prefill_tokens
        self._uploader = Uploader(self._device, (3 + RUN_FIELDS) * max_tokens + 96)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}  # each with its output
        self.graph_sizes: list[int] = []
        self.mtp = None
        if model.architecture.has_mtp_layer:
            self.mtp = MtpDrafter(MtpLayer(model), self._sampler, self._prepare_inputs)

    def launch(self, batch: Batch) -> RunningStep:
        """Start a step, without waiting for the device."""
        decode_only = batch.inputs.num_decodes == len(batch.inputs.input_ids)
        sampled_ids, logprobs = self._sampler.forward(
            batch.sampling, batch.prompt_logprobs, self.forward(batch.inputs), decode_only
        )
        if self.mtp:
            self.mtp.follow_step(batch.next_ids)
        done_event = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
        return RunningStep(batch.sampling, sampled_ids, logprobs, done_event)

    def forward(self, inputs: ModelInputs) -> torch.Tensor:
        """Return the hidden states, [num_tokens, hidden_size]. A CUDA graph adds padding rows at the end."""
        if notify_followers := self.model.tp_group.notify_followers:
            notify_followers("step", inputs=as_lists(inputs))
        forward_batch, hidden_states = self._forward(inputs)
        if self.mtp:
            self.mtp.last_forward = (forward_batch, hidden_states)
        return hidden_states

    def _forward(self, inputs: ModelInputs) -> tuple[ForwardBatch, torch.Tensor]:
        num_tokens = len(inputs.input_ids)
        num_prefill_tokens = num_tokens - inputs.num_decodes
        graph_index = bisect_left(self.graph_sizes, num_tokens)
        if num_prefill_tokens > MAX_GRAPH_PREFILL_TOKENS or graph_index == len(self.graph_sizes):
            forward_batch = self._prepare_inputs(inputs)
            return forward_batch, self._run_model(forward_batch)
        graph_size = self.graph_sizes[graph_index]
        forward_batch = self._prepare_inputs(inputs, graph_size)  # fills the buffers that the graph reads
        graph, hidden_states = self._graphs[graph_size]
        graph.replay()
        return forward_batch, hidden_states

    def compute_blank_logits(self, rows: int) -> None:
        """Compute logits from blank rows, which on a follower take the hidden states of rank 0."""
        embedding = self.model.embedding
        self._compute_logits(embedding.new_empty(rows, embedding.shape[1]))

    def canary(self) -> None:
        """Decode one token the way a request would, and raise NibbleflowError if a logit is not finite."""
        logits = self._compute_logits(self.forward(dummy_inputs(1))[:1])
        if not logits.isfinite().all():
            raise NibbleflowError("These weights give logits that are NaN or infinite.")

    def capture_graphs(self, sizes: Sequence[int]) -> None:
        """Capture a CUDA graph of the forward pass for each of these numbers of decode rows."""
        pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()
        warmup_model = self.model.warmup_model()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), _gc_disabled():
            for size in sorted(sizes, reverse=True):  # smaller graphs then reuse the largest one's memory
                forward_batch = self._prepare_inputs(dummy_inputs(size), size)
                graph = torch.cuda.CUDAGraph()
                # NCCL connects at a collective's first use, which must come before the capture.
                self.model.tp_group.broadcast(forward_batch.input_ids)
                warmup_model.forward(forward_batch)  # compiles for this size
                graph.capture_begin(pool, "thread_local")  # other threads, such as NCCL's, go on using CUDA
                hidden_states = self._run_model(forward_batch)
                graph.capture_end()
                self._graphs[size] = (graph, hidden_states)
        stream.synchronize()
        self.graph_sizes = sorted(sizes)

    def _prepare_inputs(self, inputs: ModelInputs, graph_size: int | None = None) -> ForwardBatch:
        """Upload the inputs and plan attention. In a graph, every row counts as a decode row."""
        num_tokens = len(inputs.input_ids)
        num_rows = graph_size or num_tokens
        num_decode_rows = graph_size or inputs.num_decodes
        host_runs = list_runs(inputs, graph_size) if self._states else NO_RUNS
        if graph_size and inputs.num_decodes < num_tokens:
            inputs = as_decode_only(inputs)
        input_ids, positions, slot_mapping, num_actual_tokens, run_table = self._uploader.send(
            [
                padded(inputs.input_ids, num_rows),
                padded(inputs.positions, num_rows),
                padded(inputs.slot_mapping, num_rows),
                np.array([num_tokens]),
                host_runs,
            ]
        )
        attend = {
            shape: backend.prepare(inputs.attention, num_decode_rows)
            for shape, backend in self._attention.items()
        }
        runs = Runs(run_table.view(-1, RUN_FIELDS), num_decode_rows)
        return ForwardBatch(
            input_ids, positions, slot_mapping, num_actual_tokens, attend, self._kv_caches, runs, self._states
        )

    def _run_model(self, forward_batch: ForwardBatch) -> torch.Tensor:
        """Run what a CUDA graph captures. Only rank 0 samples, so it broadcasts the resolved tokens."""
        input_ids = self.model.tp_group.broadcast(self._sampler.resolve_placeholders(forward_batch.input_ids))
        choices: list[torch.Tensor] = []
        forward_batch = forward_batch._replace(
            input_ids=input_ids, routed_experts=choices if self.routed_experts else None
        )
        hidden_states = self.model.forward(forward_batch)
        if self.routed_experts:
            self.routed_experts.record(forward_batch.slot_mapping, choices)
        return hidden_states

    def _compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """Compute the logits on all ranks, from rank 0's hidden states."""
        if notify_followers := self.model.tp_group.notify_followers:
            notify_followers("logits", rows=len(hidden_states))
        return self.model.compute_logits(self.model.tp_group.broadcast(hidden_states))
