"""One step's work, as host arrays."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nibbleflow.engine.adjustments import Adjustments, adjustments_for
from nibbleflow.engine.messages import GenerateRequest
from nibbleflow.engine.pages import SCRATCH_PAGE
from nibbleflow.engine.requests import RequestTable
from nibbleflow.kernels.attention.interface import AttentionPlan, Spans
from nibbleflow.kernels.rope import PAGE_SIZE
from nibbleflow.kernels.sampling import noise_keys
from nibbleflow.kernels.upload import Ints, expand_counts, offsets_of

MIN_SHARED_PAGES = 4  # a shorter prefix is cheaper to read again than to merge
MIN_SHARERS = 2
_NONE = np.zeros(0, np.int64)
_NO_SPANS = Spans(_NONE, np.zeros(1, np.int64), _NONE)


class Inputs(NamedTuple):
    """Decoding rows first, one token each; then chunks of prompts."""

    tokens: Ints
    positions: Ints
    cache_slots: Ints
    attention: AttentionPlan

    @property
    def decoding(self) -> int:
        return len(self.attention.own.lengths)


class SamplingBatch(NamedTuple):
    """The tokens to sample."""

    rows: Ints  # among the inputs
    slots: Ints
    ids: Ints
    positions: Ints
    temperatures: NDArray[np.float32]
    keys: Ints
    truncated: Ints  # which draws have top-k, top-p or min-p
    truncation: tuple[Ints, NDArray[np.float32], NDArray[np.float32]]
    scored: Ints  # which draws report log-probabilities
    scored_requests: list[GenerateRequest]
    adjustments: Adjustments | None


class PromptScoring(NamedTuple):
    params: GenerateRequest
    first_row: int
    targets: Ints


class Batch(NamedTuple):
    inputs: Inputs
    sampling: SamplingBatch
    prompt_scorings: list[PromptScoring]


def build_batch(table: RequestTable, decoding: Ints, prefilling: Ints, chunks: Ints) -> Batch:
    """`decoding` and `prefilling` are slots; `chunks` says how many tokens each of the latter computes."""
    slots = np.concatenate([decoding, prefilling])
    counts = np.concatenate([np.ones_like(decoding), chunks])
    owner, place = expand_counts(counts)
    token_slots = slots[owner]
    ends = table.computed[slots] + counts
    positions = table.computed[token_slots] + place
    cache_slots = table.pages[token_slots, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    prompts = _spans(table, prefilling, np.zeros_like(chunks), ends[len(decoding) :])
    plan = AttentionPlan(*_split_at_prefixes(table, decoding), prompts, offsets_of(chunks))
    first_rows = offsets_of(counts)
    complete = ends == table.length[slots]
    return Batch(
        Inputs(table.tokens[token_slots, positions], positions, cache_slots, plan),
        _sampling_batch(table, slots[complete], first_rows[1:][complete] - 1),
        _prompt_scorings(table, prefilling, chunks, first_rows[len(decoding) :]),
    )


def as_lists(arrays: tuple[Any, ...]) -> list[Any]:
    return [as_lists(entry) if isinstance(entry, tuple) else entry.tolist() for entry in arrays]


def inputs_from_lists(inputs: list[Any]) -> Inputs:
    def restored(entry: list[Any]) -> Any:
        return (
            Spans(*map(restored, entry))
            if entry and isinstance(entry[0], list)
            else np.array(entry, np.int64)
        )

    return Inputs._make([*map(restored, inputs[:-1]), AttentionPlan(*map(restored, inputs[-1]))])


def scratch_inputs(decoding: int, prompts: int = 0) -> Inputs:
    """Touches no page of any request: for warming up, capturing graphs and the canary."""

    def spans(count: int, length: int) -> Spans:
        return Spans(np.full(count, SCRATCH_PAGE), np.arange(count + 1), np.full(count, length))

    offsets = np.concatenate([np.zeros(decoding, np.int64), np.tile(np.arange(PAGE_SIZE), prompts)])
    plan = AttentionPlan(
        spans(decoding, 1),
        _NO_SPANS,
        _NONE,
        _NO_SPANS.starts,
        spans(prompts, PAGE_SIZE),
        np.arange(prompts + 1) * PAGE_SIZE,
    )
    return Inputs(np.zeros_like(offsets), offsets, SCRATCH_PAGE * PAGE_SIZE + offsets, plan)


def all_decoding(inputs: Inputs) -> Inputs:
    """The same step with each prompt token as a decoding row, which a CUDA graph can run."""
    plan = inputs.attention
    prompts = inputs.attention.prompts
    chunks = np.diff(plan.prompt_starts)
    owner = expand_counts(chunks)[0]
    before = (prompts.lengths - chunks) // PAGE_SIZE
    grouped = (before >= MIN_SHARED_PAGES) & (chunks >= MIN_SHARERS)  # such a chunk reads those pages once
    depth = np.where(grouped, before, 0)
    leaders = np.flatnonzero(grouped)
    own = _parts_of(prompts, owner, depth[owner], inputs.positions[inputs.decoding :] + 1)
    shared = _parts_of(prompts, leaders, np.zeros_like(leaders), depth[leaders] * PAGE_SIZE)
    joined = AttentionPlan(
        _joined(plan.own, own),
        _joined(plan.shared, shared),
        np.concatenate([plan.members, inputs.decoding + np.flatnonzero(grouped[owner])]),
        offsets_of(np.concatenate([np.diff(plan.member_starts), chunks[leaders]])),
        _NO_SPANS,
        _NO_SPANS.starts,
    )
    return inputs._replace(attention=joined)


def choose_prefixes(table: RequestTable, slots: Ints, users: Ints) -> None:
    """Gives each row the prefix that saves most reading: its length times the other rows that hold it."""
    pages = table.pages
    reach = (table.length[slots] - 1) // PAGE_SIZE  # a row keeps at least its newest token to itself
    # Sharing only thins out with depth, so the search stops where no page has a second user.
    width = MIN_SHARED_PAGES
    while width < pages.shape[1] and ((reach > width) & (users[pages[slots, width]] > 1)).any():
        width *= 2
    depth = np.arange(1, min(width, pages.shape[1]) + 1)
    saved = (
        (users[pages[slots, : len(depth)]] - 1)
        * depth
        * ((depth <= reach[:, None]) & (depth >= MIN_SHARED_PAGES))
    )
    table.shared[slots] = np.where(saved.any(axis=1), saved.argmax(axis=1) + 1, 0)


def _spans(table: RequestTable, slots: Ints, first_pages: Ints, ends: Ints) -> Spans:
    if not len(slots):
        return _NO_SPANS
    counts = -(-ends // PAGE_SIZE) - first_pages
    owner, place = expand_counts(counts)
    return Spans(
        table.pages[slots[owner], first_pages[owner] + place],
        offsets_of(counts),
        ends - first_pages * PAGE_SIZE,
    )


def _parts_of(spans: Spans, which: Ints, first_pages: Ints, ends: Ints) -> Spans:
    counts = -(-ends // PAGE_SIZE) - first_pages
    owner, place = expand_counts(counts)
    pages = spans.pages[(spans.starts[which] + first_pages)[owner] + place]
    return Spans(pages, offsets_of(counts), ends - first_pages * PAGE_SIZE)


def _joined(first: Spans, second: Spans) -> Spans:
    return Spans(
        *map(
            np.concatenate,
            zip(first, second._replace(starts=second.starts[1:] + len(first.pages)), strict=True),
        )
    )


def _split_at_prefixes(table: RequestTable, slots: Ints) -> tuple[Spans, Spans, Ints, Ints]:
    depth = table.shared[slots]
    ends = table.length[slots]
    if len(slots) < MIN_SHARERS or not depth.any():
        return _spans(table, slots, np.zeros_like(depth), ends), _NO_SPANS, _NONE, _NO_SPANS.starts
    # Rows that hold the same page hold the same tokens up to it.
    last_page = np.where(depth > 0, table.pages[slots, depth - 1], SCRATCH_PAGE)
    pages, leaders, group, sizes = np.unique(
        last_page, return_index=True, return_inverse=True, return_counts=True
    )
    worthwhile = (pages != SCRATCH_PAGE) & (sizes >= MIN_SHARERS)
    depth = np.where(worthwhile[group], depth, 0)
    by_group = np.argsort(group, kind="stable")
    leaders = leaders[worthwhile]
    return (
        _spans(table, slots, depth, ends),
        _spans(table, slots[leaders], np.zeros_like(leaders), depth[leaders] * PAGE_SIZE),
        by_group[depth[by_group] > 0],
        offsets_of(sizes[worthwhile]),
    )


def _sampling_batch(table: RequestTable, slots: Ints, rows: Ints) -> SamplingBatch:
    positions = table.length[slots]
    truncated = np.flatnonzero(table.truncates[slots])
    scored = np.flatnonzero(table.scored[slots])
    return SamplingBatch(
        rows=rows,
        slots=slots,
        ids=table.id[slots],
        positions=positions,
        temperatures=table.temperature[slots],
        keys=noise_keys(table.seed[slots], positions),
        truncated=truncated,
        truncation=(
            table.top_k[slots[truncated]],
            table.top_p[slots[truncated]],
            table.min_p[slots[truncated]],
        ),
        scored=scored,
        scored_requests=[table.requests[slot].params for slot in slots[scored].tolist()],
        adjustments=adjustments_for(table, slots),
    )


def _prompt_scorings(table: RequestTable, slots: Ints, chunks: Ints, first_rows: Ints) -> list[PromptScoring]:
    scorings = []
    for index in np.flatnonzero(table.scored[slots]).tolist():
        request = table.requests[int(slots[index])]
        start = int(table.computed[request.slot])
        first = request.next_scored
        end = min(start + int(chunks[index]), request.prompt_length - 1)
        if first < end:
            row = int(first_rows[index]) + first - start
            scorings.append(PromptScoring(request.params, row, request.tokens[first + 1 : end + 1]))
            request.next_scored = end
    return scorings
