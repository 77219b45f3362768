"""Every attention backend against one softmax for each token."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from nibbleflow.engine.attention_plan import decode_only_plan
from nibbleflow.engine.batch import dummy_inputs
from nibbleflow.kernels.attention import cascade_gpu, cascade_plan
from nibbleflow.kernels.attention.cascade_gpu import CascadeAttention
from nibbleflow.kernels.attention.deterministic_gpu import DeterministicAttention
from nibbleflow.kernels.attention.interface import AttentionPlan, Spans
from nibbleflow.kernels.attention.prefill_plan import list_tiles
from nibbleflow.kernels.attention.reference import TokenwiseAttention, TorchAttention
from nibbleflow.kernels.rope import PAGE_SIZE, LayerCache
from nibbleflow.kernels.upload import offsets_of
from nibbleflow.models.caches import AttentionShape
from tests.support.kernels import DEVICE, DTYPE, ON_GPU, assert_close, normal, to_reference

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning"),
    pytest.mark.usefixtures("seeded"),
]


def random_plan(prefixes, rows, chunks=()):
    """Build a plan on shuffled pages.

    `prefixes` are in pages; `rows` are (prefix or None, suffix tokens); `chunks` are (length, new tokens).
    """
    unused = iter(np.random.default_rng(0).permutation(400))

    def spans(lengths):
        counts = np.array([-(-length // PAGE_SIZE) for length in lengths], np.int64)
        pages = np.array([next(unused) for _ in range(counts.sum())], np.int64)
        return Spans(pages, offsets_of(counts), np.array(lengths, np.int64))

    groups = [
        [row for row, (prefix, _) in enumerate(rows) if prefix == group] for group in range(len(prefixes))
    ]
    return AttentionPlan(
        spans([own for _, own in rows]),
        spans([pages * PAGE_SIZE for pages in prefixes]),
        np.array([row for group in groups for row in group], np.int64),
        offsets_of(np.array([len(group) for group in groups], np.int64)),
        spans([length for length, _ in chunks]),
        offsets_of(np.array([new for _, new in chunks], np.int64)),
    )


def random_cache(shape):
    return LayerCache(
        *(normal(400, shape.kv_heads, PAGE_SIZE, dim) for dim in (shape.key_dim, shape.head_dim))
    )


def random_queries(count, shape):
    return normal(count, shape.heads, shape.head_dim + shape.rope_dim)


def naive_attention(queries, cache, plan, rows, shape):
    """Take one softmax for each token over everything that it attends to."""

    def tokens(spans, index):
        return [(page, i) for page in spans.pages_of(index) for i in range(PAGE_SIZE)][: spans.lengths[index]]

    seen = [
        (tokens(plan.prefixes, p) if p is not None else []) + tokens(plan.suffixes, i)
        for i, (p, _) in enumerate(rows)
    ]
    for chunk, new in enumerate(np.diff(plan.prompt_starts)):
        seen += [tokens(plan.prompts, chunk)[: plan.prompts.lengths[chunk] - new + 1 + i] for i in range(new)]
    out = []
    for query, slots in zip(queries, seen, strict=True):
        page, offset = torch.tensor(slots[-(shape.window or 0) :]).T
        keys, values = (
            part[page, :, offset].repeat_interleave(len(query) // part.shape[1], 1) for part in cache
        )
        if shape.rope_dim:
            keys = torch.cat([values, keys], dim=2)
        out.append(
            torch.einsum(
                "ht,thd->hd", (torch.einsum("hd,thd->ht", query, keys) * shape.scale).softmax(1), values
            )
        )
    return torch.stack(out)


SCENARIOS = {
    "unshared": ([], [(None, 1), (None, 16), (None, 17), (None, 150)]),
    "two prefixes": ([5, 37], [(1, 3), (0, 40), (None, 9), (1, 16), (0, 1)] + [(1, 2)] * 22),
    "long suffixes": ([20], [(0, 700), (0, 5), (None, 1203)]),
}
SHAPES = {
    "64": AttentionShape(9, 3, 64, 0.2),
    "128": AttentionShape(8, 1, 128, 0.2),
    "window": AttentionShape(2, 2, 64, 0.8, window=38),
    "wide window": AttentionShape(2, 1, 64, 0.2, window=590),
    "latent": AttentionShape(18, 1, 512, 0.05, rope_dim=64),
}
GPU_SHAPES = {
    "256": AttentionShape(4, 2, 256, 0.1),
    "256 in a window": AttentionShape(4, 2, 256, 0.1, window=38),
    "512": AttentionShape(16, 2, 512, 0.05),
}
every_shape = pytest.mark.parametrize(
    "shape",
    [pytest.param(shape, id=name) for name, shape in SHAPES.items()]
    + [pytest.param(shape, id=name, marks=pytest.mark.gpu) for name, shape in GPU_SHAPES.items()],
)


@every_shape
@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("spreads", [False, True])
def test_decode_attention(scenario, shape, spreads, monkeypatch):
    monkeypatch.setattr(cascade_gpu, "MAX_SPREAD_SUFFIXES_PER_SM", np.inf if spreads else 0)
    plan = random_plan(*SCENARIOS[scenario])
    rows = SCENARIOS[scenario][1]
    cache = random_cache(shape)
    size = len(rows) + (150 if ON_GPU and scenario == "two prefixes" else 2)
    queries = random_queries(size, shape)
    out = torch.full((size, shape.heads, shape.head_dim), torch.nan, device=DEVICE, dtype=DTYPE)
    live = to_reference(queries[: len(rows)])
    expected = naive_attention(live, to_reference(cache), plan, rows, shape)
    reference = TorchAttention(shape).prepare(plan, len(rows))(live, to_reference(cache))
    torch.testing.assert_close(reference, expected, atol=2e-5, rtol=1e-4)
    for row, length in enumerate(plan.suffixes.lengths):  # what an earlier request may have left behind
        for part in cache:
            part[plan.suffixes.pages_of(row)[-1], :, (length - 1) % PAGE_SIZE + 1 :] = torch.nan
    CascadeAttention(shape, out.device, size, 128).prepare(plan, size)(queries, cache, out)
    # The partial sums are rounded to bf16 too, which shows only in the widest heads.
    assert_close(out[: len(rows)], expected, gpu_tolerance=0.018 if shape.head_dim == 512 else 0.012)
    assert not out[len(rows) :].any()


@pytest.mark.gpu
@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize(
    "shape", [AttentionShape(32, 4, 128, 0.1), AttentionShape(9, 3, 64, 0.2), AttentionShape(4, 4, 256, 0.1)]
)
def test_decode_attention_for_many_rows(scenario, shape, monkeypatch):
    from nibbleflow.kernels.attention.prefixes_gpu import make_prefix_kernel

    monkeypatch.setattr(cascade_gpu, "MIN_DIVIDED_SUFFIXES_PER_SM", 0)
    prefixes, rows = SCENARIOS[scenario]
    rows = rows + [(len(prefixes) - 1, 7)] * 140 * len(prefixes[:1])
    plan = random_plan(prefixes, rows)
    cache = random_cache(shape)
    queries = random_queries(192, shape)
    expected = naive_attention(to_reference(queries[: len(rows)]), to_reference(cache), plan, rows, shape)
    attention = CascadeAttention(shape, queries.device, 192, 128, make_prefix_kernel(shape, DTYPE))
    outputs = torch.full((3, *queries.shape), torch.nan, device=DEVICE, dtype=DTYPE)
    attend = attention.prepare(dummy_inputs(192).attention, 192)  # a graph keeps the first plan's launches
    attention.prepare(plan, 192)
    for out in outputs:
        attend(queries, cache, out)
    assert_close(outputs[0, : len(rows)], expected, gpu_tolerance=0.04)
    assert (outputs[0, : len(rows)].cpu() - expected).norm() < 0.006 * expected.norm()
    assert (outputs == outputs[0]).all() and not outputs[0, len(rows) :].any()


@pytest.mark.parametrize("rows", [[(None, 1)], [(None, 700)], [(0, 3), (0, 90)]])
def test_decode_attention_for_one_small_tile(rows):
    shape = SHAPES["128"]
    plan = random_plan([9] * (len(rows) - 1), rows)
    cache = random_cache(shape)
    queries = random_queries(len(rows), shape)
    out = torch.full_like(queries, torch.nan)
    CascadeAttention(shape, out.device, 2, 128).prepare(plan, len(rows))(queries, cache, out)
    assert_close(out, naive_attention(to_reference(queries), to_reference(cache), plan, rows, shape))


@every_shape
def test_prefill_beside_decode_rows(shape, device):
    rows = [(0, 5), (0, 20), (None, 3)]
    plan = random_plan([4], rows, [(1, 1), (33, 33), (700, 7), (64, 16)])
    cache = random_cache(shape)
    queries = random_queries(60, shape)
    if device == "cpu":
        actual = TorchAttention(shape).prepare(plan, 3)(to_reference(queries), to_reference(cache))
    else:
        from nibbleflow.kernels.attention.combined_gpu import GpuAttention, make_prefill

        prompts = make_prefill(shape, queries.device, DTYPE)
        attention = GpuAttention(prompts, CascadeAttention(shape, queries.device, 3, 128))
        actual = attention.prepare(plan, 3)(queries, cache)
    assert_close(actual, naive_attention(to_reference(queries), to_reference(cache), plan, rows, shape))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        AttentionShape(32, 4, 128, 0.09),
        AttentionShape(14, 2, 128, 0.3, window=300),
        AttentionShape(15, 15, 64, 0.125),
        AttentionShape(16, 8, 256, 0.06, window=129),
    ],
)
def test_long_prefill_chunks(shape):
    from nibbleflow.kernels.attention.combined_gpu import make_prefill

    chunks = [(2100, 1900), (128, 128), (129, 1), (257, 130), (1552, 66)]
    plan = random_plan([], [], chunks)
    cache = random_cache(shape)
    queries = random_queries(plan.prompt_starts[-1], shape)
    expected = TorchAttention(shape).prepare(plan, 0)(to_reference(queries), to_reference(cache))
    for chunk, (length, _) in enumerate(chunks):  # what an earlier request may have left behind
        for part in cache:
            part[plan.prompts.pages_of(chunk)[-1], :, (length - 1) % PAGE_SIZE + 1 :] = torch.nan
    outputs = torch.full((3, *queries.shape), torch.nan, device=DEVICE, dtype=DTYPE)
    attend = make_prefill(shape, queries.device, DTYPE).prepare(plan)
    for out in outputs:
        attend(queries, cache, out)
    assert_close(outputs[0], expected, gpu_tolerance=0.04)
    assert (outputs[0].cpu() - expected).norm() < 0.004 * expected.norm()
    assert (outputs == outputs[0]).all()


@pytest.mark.parametrize("tile_tokens", [1, 16, 42])
def test_prefill_tiles_hold_every_token_once_with_its_own_context(tile_tokens):
    plan = random_plan([], [], [(1, 1), (33, 33), (700, 85), (64, 16)])
    tiles = list_tiles(plan, tile_tokens)
    listed = sorted(
        (first + index, page, length - count + 1 + index)
        for first, count, page, length in tiles
        for index in range(count)
    )
    expected = [(0, 1)] + [(1, n) for n in range(1, 34)]
    expected += [(4, n) for n in range(616, 701)] + [(48, n) for n in range(49, 65)]
    assert listed == [(token, *context) for token, context in enumerate(expected)]
    assert tiles[:, 1].max() == tile_tokens and (np.diff(tiles[:, 3]) <= 0).all()


@every_shape
def test_deterministic_attention(shape):
    rows = [(0, 5), (1, 70), (None, 3), (0, 64), (1, 1)]
    plan = random_plan([4, 7], rows, [(1, 1), (33, 33), (140, 7)])
    cache = random_cache(shape)
    queries = random_queries(46, shape)
    expected = naive_attention(to_reference(queries), to_reference(cache), plan, rows, shape)
    reference = TokenwiseAttention(shape).prepare(plan, 5)(to_reference(queries), to_reference(cache))
    torch.testing.assert_close(reference, expected, atol=2e-5, rtol=1e-4)
    attention = DeterministicAttention(shape, queries.device, 64, 128, 64)
    assert_close(actual := attention.prepare(plan, 5)(queries, cache), expected)
    if ON_GPU:
        positions = np.concatenate([np.zeros(6, int), np.arange(33), np.arange(133, 140)])
        assert torch.equal(attention.prepare(decode_only_plan(plan, positions), 46)(queries, cache), actual)


@pytest.mark.parametrize("seed", range(30))
def test_work_items_cover_every_page_once_and_fit_their_buffers(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(1, 90))
    tile_rows = int(rng.choice([1, 8, 21]))
    target_items = int(rng.choice([2, 66, 264]))
    own_pages = rng.choice([1, 3, 40, 900], count, p=[0.5, 0.4, 0.05, 0.05])
    group = rng.integers(-1, 4, count)
    groups = [rows for g in range(4) if len(rows := np.flatnonzero(group == g))]
    shared_pages = rng.integers(1, 500, len(groups))
    total = own_pages.sum()
    own = Spans(np.arange(total), offsets_of(own_pages), own_pages * PAGE_SIZE - 3)
    shared = Spans(total + np.arange(shared_pages.sum()), offsets_of(shared_pages), shared_pages * PAGE_SIZE)
    members = np.array([row for rows in groups for row in rows], int)
    sizes = np.array(list(map(len, groups)), int)
    plan = AttentionPlan(own, shared, members, offsets_of(sizes), None, None)
    tables = cascade_plan.plan_cascade(
        plan, count, tile_rows, target_items, spreads=seed % 3 == 0, divided_heads=2 * (seed % 3 == 1)
    )
    unshared = dummy_inputs(count).attention  # on which a graph is captured, with the tables' addresses
    captured = cascade_plan.plan_cascade(unshared, count, tile_rows, target_items)
    assert [table.size for table in tables[:-1]] == [table.size for table in captured[:-1]]
    if seed % 3 == 1 and tables.counts[0]:
        assert 0 < tables.counts[1] <= 2 * target_items
    read = [
        tables.pages[first : first - (-tokens // PAGE_SIZE)].tolist()
        for first, tokens, *_ in tables.row_table
    ]
    written = []
    for first, size, page, tokens, partial, _ in tables.items.reshape(-1, cascade_plan.ITEM_FIELDS)[
        : tables.counts[0]
    ]:
        assert 0 < size <= tile_rows and tokens > 0
        for row in tables.members[first : first + size]:
            read[row] += tables.pages[page : page - (-tokens // PAGE_SIZE)].tolist()
            written.append(tables.row_table[row, 2] + partial)
    for row in range(count):
        prefix = [shared.pages_of(g) for g, rows in enumerate(groups) if row in rows]
        assert sorted(read[row]) == np.concatenate([own.pages_of(row), *prefix]).tolist()
    assert sorted(written) == list(range(tables.row_table[:, 3].sum()))
    assert tables.row_table[:, 3].max() <= 2 * cascade_plan.MAX_SPLITS
    assert len(written) <= cascade_plan.max_partials(count, target_items, tile_rows)
