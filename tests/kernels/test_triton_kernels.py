"""Triton kernels against their torch references: on a GPU in bf16, or in Triton's interpreter in fp32."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from nibbleflow.engine.batch import Inputs, all_decoding
from nibbleflow.kernels import routing_gpu, sampling
from nibbleflow.kernels.attention import cascade_plan
from nibbleflow.kernels.attention.cascade_gpu import CascadeAttention
from nibbleflow.kernels.attention.deterministic_gpu import DeterministicAttention
from nibbleflow.kernels.attention.interface import AttentionPlan, Spans
from nibbleflow.kernels.attention.reference import TokenwiseAttention, TorchAttention
from nibbleflow.kernels.gemm import linear_gpu
from nibbleflow.kernels.gemm.linear import TorchLinear
from nibbleflow.kernels.gemm.linear_gpu import TritonLinear
from nibbleflow.kernels.rope import PAGE_SIZE, LayerCache, QkvEpilogue
from nibbleflow.kernels.suite import Kernels, gpu_kernels
from nibbleflow.kernels.upload import offsets_of
from tests.support.formats import decode_awq, encode_awq

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
FAST = gpu_kernels()
REFERENCE = Kernels()
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE).to(dtype)


def exact(value):
    """A copy in fp32 on the CPU, for the reference."""
    if isinstance(value, tuple):
        return type(value)(*map(exact, value))
    if not torch.is_tensor(value):
        return value
    return value.to("cpu", torch.float32 if value.is_floating_point() else None, copy=True)


def assert_close(found, expected):
    tolerance = 0.012 if ON_GPU else 2e-5
    torch.testing.assert_close(exact(found), expected, rtol=tolerance, atol=tolerance * float(expected.std()))


@pytest.mark.parametrize(("width", "terms"), [(576, 0), (960, 1), (4304, 1), (2048, 8), (100, 3)])
@pytest.mark.parametrize("centred", [False, True])
def test_add_norm(width, terms, centred):
    update = normal(5 * terms, width) if terms else None
    topk_weights = normal(5, terms, dtype=torch.float32)
    arguments = [normal(5, width), update, topk_weights if terms > 1 else None, normal(width), 1e-2]
    arguments.append(normal(width) if centred else None)
    copies = list(map(exact, arguments))
    assert_close(FAST.add_norm(*arguments), REFERENCE.add_norm(*copies))
    assert_close(arguments[0], copies[0])


@pytest.mark.parametrize(("width", "experts"), [(100, None), (4304, 1), (768, 6)])
def test_gated_silu(width, experts):
    relative_scales = normal(experts, 2, dtype=torch.float32) if experts else None
    chosen = torch.randint(6, (7, 2), device=DEVICE, dtype=torch.int32) if experts == 6 else None
    arguments = [normal(14, 2 * width), relative_scales, chosen]
    assert_close(FAST.silu_and_mul(*arguments), REFERENCE.silu_and_mul(*map(exact, arguments)))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "extras"), [(9, 3, 64, False), (32, 4, 128, True), (7, 1, 64, True)]
)
def test_rotate_and_store(heads, kv_heads, dim, extras):
    width = (heads + 2 * kv_heads) * dim
    optional = [normal(1, 3, dtype=torch.float32), normal(width), normal(2 * dim)] if extras else [None] * 3
    transform = QkvEpilogue(*optional, 1e-2, normal(50, dim, dtype=torch.float32))
    positions, slots = (torch.randperm(48, device=DEVICE)[:6].int() for _ in range(2))
    cache = LayerCache(normal(3, kv_heads, PAGE_SIZE, dim), normal(3, kv_heads, PAGE_SIZE, dim))
    arguments = [normal(6, width), transform, positions, slots, cache]
    copies = list(map(exact, arguments))
    assert_close(FAST.rope_and_store_kv(*arguments), REFERENCE.rope_and_store_kv(*copies))
    assert_close(cache.keys, copies[-1].keys)
    assert_close(cache.values, copies[-1].values)


@pytest.mark.parametrize(
    ("tokens", "experts", "k", "normalize"), [(1, 128, 8, True), (37, 5, 3, False), (9, 60, 4, True)]
)
def test_route(tokens, experts, k, normalize):
    logits = normal(tokens, experts, dtype=torch.float32)
    found = FAST.route(logits, k, normalize)
    expected = REFERENCE.route(exact(logits), k, normalize)
    assert found.experts.tolist() == expected.experts.tolist()
    torch.testing.assert_close(found.topk_weights.cpu(), expected.topk_weights)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 0.0])
def test_route_gives_distinct_real_experts_whatever_the_logits(value):
    chosen = FAST.route(torch.full((2, 5), value, device=DEVICE), 3, True).experts.tolist()
    assert all(len(set(row)) == 3 and set(row) <= set(range(5)) for row in chosen)


@pytest.mark.parametrize(("tokens", "experts", "k"), [(33, 5, 3), (256, 3, 1), (2500, 9, 8), (4097, 2, 2)])
def test_group(tokens, experts, k):
    chosen = normal(tokens, experts, dtype=torch.float32).topk(k).indices.int()
    groups = routing_gpu.group(chosen, experts + 1, torch.tensor([tokens - 3], device=DEVICE).int())
    for expert, (pairs, count) in enumerate(zip(*groups, strict=True)):
        assert pairs[:count].tolist() == (chosen[:-3].flatten() == expert).nonzero()[:, 0].tolist()


@pytest.mark.parametrize("per_pair", [False, True])
@pytest.mark.parametrize(("tokens", "rows", "columns"), [(1, 100, 72), (23, 192, 128), (150, 130, 64)])
def test_sixteen_bit_experts(tokens, rows, columns, per_pair):
    weight = normal(5, rows, columns)
    routing = FAST.route(normal(tokens, 5, dtype=torch.float32), 2, True)
    inputs = normal(tokens * (1 + per_pair), columns)
    expected = TorchLinear(exact(weight)).forward_experts(exact(inputs), exact(routing))
    assert_close(TritonLinear(weight).forward_experts(inputs, routing), expected)


@pytest.mark.parametrize("group", [None, 32, 128])
@pytest.mark.parametrize(("tokens", "rows"), [(1, 72), (40, 136), (150, 264)])
def test_triton_products_in_sixteen_bits_and_awq(tokens, rows, group):
    weights = normal(3, rows, 256)
    inputs = normal(tokens, 256)
    stored = [weights]
    routing = FAST.route(normal(tokens, 3, dtype=torch.float32), 1, True)
    if group:
        packed = [encode_awq(weight.cpu(), group) for weight in weights]
        stored = [torch.stack([one[name] for one in packed]).to(DEVICE) for name in packed[0]]
        weights = torch.stack([decode_awq(**one) for one in packed])
    matrix = TritonLinear(*stored)
    expected = TorchLinear(exact(weights))
    assert_close(matrix.forward(inputs), exact(inputs) @ exact(weights[0]).T)
    assert_close(
        matrix.forward_experts(inputs, routing), expected.forward_experts(exact(inputs), exact(routing))
    )


@pytest.mark.gpu
def test_every_tile_gives_a_row_the_same_bits():
    inputs = normal(2500, 2048)
    for weight in (normal(128, 2048), normal(20_001, 2048)):
        whole = linear_gpu.compute_logits(inputs, weight)
        for count in (1, 16, 17, 64, 65, 300):
            assert torch.equal(linear_gpu.compute_logits(inputs[7 : 7 + count], weight), whole[7 : 7 + count])


@pytest.mark.parametrize("vocabulary", [260, 9001])
def test_sample(vocabulary):
    logits = normal(12, vocabulary, dtype=torch.float32)
    logits[0, [200, 17, -1]] = 9.0
    logits[1, -3] = logits[7, 5] = torch.nan
    logits[2, 4] = torch.inf
    logits[3] = -torch.inf
    logits[8, 3:] = -torch.inf
    temperatures = torch.tensor([0.0] * 6 + [0.5, 1, 1, 1, 2, 9], device=DEVICE)
    keys = torch.from_numpy(sampling.noise_keys(np.arange(12, dtype=np.uint64), np.full(12, 3))).to(DEVICE)
    found = torch.empty(12, dtype=torch.int32, device=DEVICE)
    expected = torch.empty(12, dtype=torch.int32)
    FAST.sample(logits, temperatures, keys, found)
    REFERENCE.sample(exact(logits), exact(temperatures), exact(keys), expected)
    assert found.tolist() == expected.tolist() and found.tolist()[:4] == [17, -1, -1, -1]


def random_plan(prefixes, rows, chunks=()):
    """`prefixes` are in pages; `rows` are (prefix or None, own tokens); `chunks` are (length, new)."""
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


def plain_attention(queries, cache, plan, rows):
    """One softmax for each token over everything that it sees."""

    def tokens(spans, index):
        return [(page, i) for page in spans.pages_of(index) for i in range(PAGE_SIZE)][: spans.lengths[index]]

    seen = [
        (tokens(plan.shared, p) if p is not None else []) + tokens(plan.own, i)
        for i, (p, _) in enumerate(rows)
    ]
    for chunk, new in enumerate(np.diff(plan.prompt_starts)):
        seen += [tokens(plan.prompts, chunk)[: plan.prompts.lengths[chunk] - new + 1 + i] for i in range(new)]
    out = []
    for query, places in zip(queries, seen, strict=True):
        page, offset = torch.tensor(places).T
        keys, values = (
            part[page, :, offset].repeat_interleave(len(query) // part.shape[1], 1) for part in cache
        )
        out.append(
            torch.einsum("ht,thd->hd", (torch.einsum("hd,thd->ht", query, keys) * 0.2).softmax(1), values)
        )
    return torch.stack(out)


MIXES = {
    "unshared": ([], [(None, 1), (None, 16), (None, 17), (None, 150)]),
    "two prefixes": ([5, 37], [(1, 3), (0, 40), (None, 9), (1, 16), (0, 1)] + [(1, 2)] * 22),
    "long tails": ([20], [(0, 700), (0, 5), (None, 1203)]),
}
HEADS = [(9, 3, 64), (8, 1, 128), (2, 2, 64)]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"), [*HEADS, pytest.param(4, 2, 256, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("mix", MIXES)
def test_decoding_attention(topk_weights, heads, kv_heads, dim):
    plan = random_plan(*MIXES[topk_weights])
    rows = MIXES[topk_weights][1]
    cache = LayerCache(normal(400, kv_heads, PAGE_SIZE, dim), normal(400, kv_heads, PAGE_SIZE, dim))
    size = len(rows) + (150 if ON_GPU and topk_weights == "two prefixes" else 2)
    queries = normal(size, heads, dim)
    out = torch.full((size, heads, dim), torch.nan, device=DEVICE, dtype=DTYPE)
    live = exact(queries[: len(rows)])
    expected = plain_attention(live, exact(cache), plan, rows)
    reference = TorchAttention(kv_heads, 0.2).prepare(plan, len(rows))(live, exact(cache))
    torch.testing.assert_close(reference, expected, atol=1e-5, rtol=1e-4)
    for row, length in enumerate(plan.own.lengths):  # what an earlier request may have left behind
        for part in cache:
            part[plan.own.pages_of(row)[-1], :, (length - 1) % PAGE_SIZE + 1 :] = torch.nan
    CascadeAttention(cache.keys, heads, 0.2, size, 128).prepare(plan, size)(queries, cache, out)
    assert_close(out[: len(rows)], expected)
    assert not out[len(rows) :].any()


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), HEADS[:2])
def test_prompts_beside_decoding_rows(heads, kv_heads, dim, device):
    rows = [(0, 5), (0, 20), (None, 3)]
    plan = random_plan([4], rows, [(1, 1), (33, 33), (300, 7), (64, 16)])
    cache = LayerCache(*(normal(400, kv_heads, PAGE_SIZE, dim) for _ in range(2)))
    queries = normal(60, heads, dim)
    if device == "cpu":
        found = TorchAttention(kv_heads, 0.2).prepare(plan, 3)(exact(queries), exact(cache))
    else:
        from nibbleflow.kernels.attention.flashinfer_gpu import GpuAttention, PrefillAttention

        prompts = PrefillAttention(queries.device, heads, kv_heads, dim, 0.2)
        found = GpuAttention(prompts, CascadeAttention(cache.keys, heads, 0.2, 3, 128)).prepare(plan, 3)(
            queries, cache
        )
    assert_close(found, plain_attention(exact(queries), exact(cache), plan, rows))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"), [*HEADS[:2], pytest.param(4, 2, 256, marks=pytest.mark.gpu)]
)
def test_attention_in_a_fixed_order(heads, kv_heads, dim):
    rows = [(0, 5), (1, 70), (None, 3), (0, 64), (1, 1)]
    plan = random_plan([4, 7], rows, [(1, 1), (33, 33), (140, 7)])
    cache = LayerCache(*(normal(400, kv_heads, PAGE_SIZE, dim) for _ in range(2)))
    queries = normal(46, heads, dim)
    expected = plain_attention(exact(queries), exact(cache), plan, rows)
    torch.testing.assert_close(
        TokenwiseAttention(kv_heads, 0.2).prepare(plan, 5)(exact(queries), exact(cache)),
        expected,
        atol=1e-5,
        rtol=1e-4,
    )
    attention = DeterministicAttention(cache.keys, heads, 0.2, 64, 128, 64)
    assert_close(found := attention.prepare(plan, 5)(queries, cache), expected)
    if ON_GPU:
        positions = np.concatenate([np.zeros(6, int), np.arange(33), np.arange(133, 140)])
        as_rows = all_decoding(Inputs(positions, positions, positions, plan)).attention
        assert torch.equal(attention.prepare(as_rows, 46)(queries, cache), found)


@pytest.mark.parametrize("seed", range(30))
def test_pieces_cover_every_page_once_and_fit_their_buffers(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(1, 90))
    tile_rows = int(rng.choice([1, 8, 21]))
    wanted = int(rng.choice([2, 66, 264]))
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
    cut = cascade_plan.cut_into_pieces(plan, count, tile_rows, wanted)
    read = [cut.pages[first : first - (-tokens // PAGE_SIZE)].tolist() for first, tokens, _, _ in cut.rows]
    written = []
    for first, size, page, pages, partial in cut.pieces.reshape(-1, 5)[: cut.piece_count[0]]:
        assert 0 < size <= tile_rows and pages > 0
        for row in cut.members[first : first + size]:
            read[row] += cut.pages[page : page + pages].tolist()
            written.append(cut.rows[row, 2] + partial)
    for row in range(count):
        prefix = [shared.pages_of(g) for g, rows in enumerate(groups) if row in rows]
        assert sorted(read[row]) == np.concatenate([own.pages_of(row), *prefix]).tolist()
    assert sorted(written) == list(range(cut.rows[:, 3].sum()))
    assert len(written) <= cascade_plan.most_partials(count, wanted, tile_rows)
