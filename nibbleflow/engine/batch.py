"""One step's work, as host arrays."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nibbleflow.engine.adjustments import LogitAdjustments, build_adjustments
from nibbleflow.engine.attention_plan import NO_ROWS, NO_SPANS, decode_only_plan, plan_decodes, request_spans
from nibbleflow.engine.messages import GenerateRequest
from nibbleflow.engine.pages import SCRATCH_PAGE
from nibbleflow.engine.requests import RequestTable
from nibbleflow.kernels.attention.interface import AttentionPlan, Spans
from nibbleflow.kernels.rope import PAGE_SIZE
from nibbleflow.kernels.sampling import noise_keys
from nibbleflow.kernels.upload import IntArray, expand_counts, offsets_of, padded


class ModelInputs(NamedTuple):
    """The inputs of a forward pass. Decode rows come first, one token each, and then prefill chunks."""

    input_ids: IntArray  # [num_tokens]
    positions: IntArray  # [num_tokens]
    slot_mapping: IntArray  # [num_tokens]: where each key and value goes, as page * PAGE_SIZE + offset
    attention: AttentionPlan
    # For a model with states: the slots that each decode row, and then each chunk, reads and writes.
    state_sources: IntArray = NO_ROWS
    state_targets: IntArray = NO_ROWS

    @property
    def num_decodes(self) -> int:
        return len(self.attention.suffixes.lengths)


class SamplingBatch(NamedTuple):
    """The tokens that a step samples: one for each fully computed request, and one for each draft."""

    logits_indices: IntArray  # the rows of the hidden states to sample from
    slots: IntArray
    request_ids: IntArray
    positions: IntArray
    temperatures: NDArray[np.float32]
    noise_keys: IntArray
    truncated_rows: IntArray  # the rows with top-k, top-p or min-p; the next three have an entry for each
    top_k: IntArray
    top_p: NDArray[np.float32]
    min_p: NDArray[np.float32]
    logprob_rows: IntArray  # the rows that return log-probabilities
    logprob_requests: list[GenerateRequest]
    adjustments: LogitAdjustments | None


class PromptLogprobsChunk(NamedTuple):
    """Consecutive prompt tokens of one request whose log-probabilities a step returns."""

    params: GenerateRequest
    first_row: int  # the row of the hidden states that predicts the first target
    target_ids: IntArray


class Batch(NamedTuple):
    """Everything that the runner needs for one step."""

    inputs: ModelInputs
    sampling: SamplingBatch
    prompt_logprobs: list[PromptLogprobsChunk]
    token_slots: IntArray  # [num_tokens]: each token's request
    next_ids: IntArray = NO_ROWS  # for an MTP layer: the token after each, which may be a placeholder


def build_batch(
    table: RequestTable, decode_slots: IntArray, prefill_slots: IntArray, chunk_lens: IntArray
) -> Batch:
    """Build a step of one token for each decode slot and `chunk_lens` tokens for each prefill slot."""
    inputs, token_slots = _build_inputs(table, decode_slots, prefill_slots, chunk_lens)
    sampled_rows = np.flatnonzero(inputs.positions + 1 == table.num_tokens[token_slots])
    chunk_starts = len(decode_slots) + inputs.attention.prompt_starts
    return Batch(
        inputs,
        build_sampling_batch(table, token_slots[sampled_rows], sampled_rows),
        take_prompt_logprobs(table, prefill_slots, chunk_lens, chunk_starts),
        token_slots,
    )


def build_verification_batch(table: RequestTable, slots: IntArray, num_drafts: IntArray) -> Batch:
    """Build a step that samples after each decode slot's newest token, and after each draft behind that."""
    has_drafts = num_drafts > 0
    inputs, token_slots = _build_inputs(
        table, slots[~has_drafts], slots[has_drafts], num_drafts[has_drafts] + 1
    )
    sampling = build_sampling_batch(table, token_slots, np.arange(len(token_slots)), inputs.positions + 1)
    return Batch(inputs, sampling, [], token_slots)


def build_draft_inputs(
    table: RequestTable, slots: IntArray, positions: IntArray, input_ids: IntArray
) -> ModelInputs:
    """Build the inputs of one decode row for each slot, at a position ahead of the table's."""
    suffixes = request_spans(table, slots, np.zeros_like(positions), positions + 1)
    plan = AttentionPlan(suffixes, NO_SPANS, NO_ROWS, NO_SPANS.starts, NO_SPANS, NO_SPANS.starts)
    return ModelInputs(input_ids, positions, _slot_mapping(table, slots, positions), plan)


def _slot_mapping(table: RequestTable, token_slots: IntArray, positions: IntArray) -> IntArray:
    return table.page_table[token_slots, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE


def _build_inputs(
    table: RequestTable, decode_slots: IntArray, prefill_slots: IntArray, chunk_lens: IntArray
) -> tuple[ModelInputs, IntArray]:
    """Return the inputs of a forward pass, and each token's slot."""
    num_decodes = len(decode_slots)
    slots = np.concatenate([decode_slots, prefill_slots])
    query_lens = np.concatenate([np.ones_like(decode_slots), chunk_lens])
    seq_lens = table.num_computed_tokens[slots] + query_lens

    request_index, offsets = expand_counts(query_lens)
    token_slots = slots[request_index]
    positions = table.num_computed_tokens[token_slots] + offsets
    slot_mapping = _slot_mapping(table, token_slots, positions)

    prefills = request_spans(table, prefill_slots, np.zeros_like(chunk_lens), seq_lens[num_decodes:])
    suffixes, prefixes, members, member_starts = plan_decodes(table, decode_slots)
    plan = AttentionPlan(suffixes, prefixes, members, member_starts, prefills, offsets_of(chunk_lens))
    return ModelInputs(table.token_ids[token_slots, positions], positions, slot_mapping, plan), token_slots


def as_lists(arrays: tuple[Any, ...]) -> list[Any]:
    """Convert nested tuples of arrays, such as `ModelInputs`, to lists that can be sent as JSON."""
    return [as_lists(entry) if isinstance(entry, tuple) else entry.tolist() for entry in arrays]


def inputs_from_lists(inputs: list[Any]) -> ModelInputs:
    """Rebuild the `ModelInputs` that `as_lists` converted."""

    def restore(entry: list[Any]) -> Any:
        if entry and isinstance(entry[0], list):
            return Spans._make(map(restore, entry))
        return np.array(entry, np.int64)

    input_ids, positions, slot_mapping, plan_fields, sources, targets = inputs
    plan = AttentionPlan._make(map(restore, plan_fields))
    return ModelInputs(
        restore(input_ids),
        restore(positions),
        restore(slot_mapping),
        plan,
        restore(sources),
        restore(targets),
    )


def dummy_inputs(num_decodes: int, num_prefills: int = 0) -> ModelInputs:
    """Build inputs that touch only the scratch page, for warm-up, graph capture and the canary."""

    def scratch_spans(count: int, length: int) -> Spans:
        return Spans(np.full(count, SCRATCH_PAGE), np.arange(count + 1), np.full(count, length))

    positions = np.concatenate([np.zeros(num_decodes, np.int64), np.tile(np.arange(PAGE_SIZE), num_prefills)])
    plan = AttentionPlan(
        scratch_spans(num_decodes, 1),
        NO_SPANS,
        NO_ROWS,
        NO_SPANS.starts,
        scratch_spans(num_prefills, PAGE_SIZE),
        np.arange(num_prefills + 1) * PAGE_SIZE,
    )
    return ModelInputs(np.zeros_like(positions), positions, SCRATCH_PAGE * PAGE_SIZE + positions, plan)


def as_decode_only(inputs: ModelInputs) -> ModelInputs:
    """Return the same step with each prefill token as a decode row, so that a CUDA graph can run it."""
    return inputs._replace(attention=decode_only_plan(inputs.attention, inputs.positions))


def list_runs(inputs: ModelInputs, graph_size: int | None = None) -> IntArray:
    """Return the table of `Runs`. A graph has a run for each of its rows, so some of them may be empty.

    Rows that pad a graph's batch have no state, as in `dummy_inputs`.
    """
    num_padding_rows = graph_size - len(inputs.input_ids) if graph_size else 0
    chunk_lens = np.diff(inputs.attention.prompt_starts)
    lengths = np.concatenate([np.ones(inputs.num_decodes, int), chunk_lens, np.ones(num_padding_rows, int)])
    lengths = padded(lengths, graph_size or len(lengths))
    sources = padded(inputs.state_sources, len(lengths))
    targets = padded(inputs.state_targets, len(lengths))
    return np.stack([offsets_of(lengths)[:-1], lengths, sources, targets], axis=1)


def build_sampling_batch(
    table: RequestTable, slots: IntArray, logits_indices: IntArray, positions: IntArray | None = None
) -> SamplingBatch:
    """Collect the parameters for sampling these slots at `positions`, or else after their newest tokens."""
    if positions is None:
        positions = table.num_tokens[slots]
    truncated_rows = np.flatnonzero(table.truncates[slots])
    truncated_slots = slots[truncated_rows]
    logprob_rows = np.flatnonzero(table.returns_logprobs[slots])
    return SamplingBatch(
        logits_indices=logits_indices,
        slots=slots,
        request_ids=table.request_id[slots],
        positions=positions,
        temperatures=table.temperature[slots],
        noise_keys=noise_keys(table.seed[slots], positions),
        truncated_rows=truncated_rows,
        top_k=table.top_k[truncated_slots],
        top_p=table.top_p[truncated_slots],
        min_p=table.min_p[truncated_slots],
        logprob_rows=logprob_rows,
        logprob_requests=[table.requests[slot].params for slot in slots[logprob_rows].tolist()],
        adjustments=build_adjustments(table, slots, positions),
    )


def take_prompt_logprobs(
    table: RequestTable, slots: IntArray, chunk_lens: IntArray, query_starts: IntArray
) -> list[PromptLogprobsChunk]:
    """List the prompt log-probabilities that these chunks give, and move each request past them."""
    chunks = []
    for index in np.flatnonzero(table.returns_logprobs[slots]).tolist():
        request = table.requests[int(slots[index])]
        chunk_start = int(table.num_computed_tokens[request.slot])
        start = request.next_logprob_position
        end = min(chunk_start + int(chunk_lens[index]), request.prompt_length - 1)
        if start < end:
            first_row = int(query_starts[index]) + start - chunk_start
            target_ids = request.token_ids[start + 1 : end + 1]
            chunks.append(PromptLogprobsChunk(request.params, first_row, target_ids))
            request.next_logprob_position = end
    return chunks
