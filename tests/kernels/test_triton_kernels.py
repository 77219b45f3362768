"""Triton kernels against their torch references: on a GPU in bf16, or in Triton's interpreter in fp32."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from nibbleflow.engine.batch import ModelInputs, as_decode_only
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
from nibbleflow.kernels.routing import GroupLimit
from nibbleflow.kernels.suite import Kernels, gpu_kernels
from nibbleflow.kernels.upload import offsets_of
from tests.support.formats import decode_awq, encode_awq

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
TRITON = gpu_kernels()
REFERENCE = Kernels()
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE).to(dtype)


def to_reference(value):
    """Return a copy in fp32 on the CPU, for the reference."""
    if isinstance(value, tuple):
        return type(value)(*map(to_reference, value))
    if not torch.is_tensor(value):
        return value
    return value.to("cpu", torch.float32 if value.is_floating_point() else None, copy=True)


def assert_close(actual, expected):
    tolerance = 0.012 if ON_GPU else 2e-5
    torch.testing.assert_close(
        to_reference(actual), expected, rtol=tolerance, atol=tolerance * float(expected.std())
    )


@pytest.mark.parametrize(("width", "num_updates"), [(576, 0), (960, 1), (4304, 1), (2048, 8), (100, 3)])
@pytest.mark.parametrize("layer_norm", [False, True])
def test_add_norm(width, num_updates, layer_norm):
    update = normal(5 * num_updates, width) if num_updates else None
    topk_weights = normal(5, num_updates, dtype=torch.float32)
    arguments = [normal(5, width), update, topk_weights if num_updates > 1 else None, normal(width), 1e-2]
    arguments.append(normal(width) if layer_norm else None)
    arguments.append(normal(5, width) if num_updates == 3 else None)
    copies = list(map(to_reference, arguments))
    assert_close(TRITON.add_norm(*arguments), REFERENCE.add_norm(*copies))
    assert_close(arguments[0], copies[0])


@pytest.mark.parametrize(("width", "experts"), [(100, None), (4304, 1), (768, 6)])
def test_silu_and_mul(width, experts):
    relative_scales = normal(experts, 2, dtype=torch.float32) if experts else None
    topk_ids = torch.randint(6, (7, 2), device=DEVICE, dtype=torch.int32) if experts == 6 else None
    arguments = [normal(14, 2 * width), relative_scales, topk_ids]
    assert_close(TRITON.silu_and_mul(*arguments), REFERENCE.silu_and_mul(*map(to_reference, arguments)))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "extras"), [(9, 3, 64, False), (32, 4, 128, True), (7, 1, 64, True)]
)
@pytest.mark.parametrize("rotary_share", [1, 0.5, 0.75])
def test_rope_and_store_kv(heads, kv_heads, dim, extras, rotary_share):
    width = (heads + 2 * kv_heads) * dim
    optional = [normal(1, 3, dtype=torch.float32), normal(width), normal(2 * dim)] if extras else [None] * 3
    epilogue = QkvEpilogue(*optional, 1e-2, normal(50, int(dim * rotary_share), dtype=torch.float32))
    positions, slots = (torch.randperm(48, device=DEVICE)[:6].int() for _ in range(2))
    cache = LayerCache(normal(3, kv_heads, PAGE_SIZE, dim), normal(3, kv_heads, PAGE_SIZE, dim))
    arguments = [normal(6, width), epilogue, positions, slots, cache]
    copies = list(map(to_reference, arguments))
    assert_close(TRITON.rope_and_store_kv(*arguments), REFERENCE.rope_and_store_kv(*copies))
    assert_close(cache.keys, copies[-1].keys)
    assert_close(cache.values, copies[-1].values)


@pytest.mark.parametrize(
    ("tokens", "experts", "k", "normalize"), [(1, 128, 8, True), (37, 5, 3, False), (9, 60, 4, True)]
)
def test_route(tokens, experts, k, normalize):
    logits = normal(tokens, experts, dtype=torch.float32)
    actual = TRITON.route(logits, k, normalize)
    expected = REFERENCE.route(to_reference(logits), k, normalize)
    assert actual.experts.tolist() == expected.experts.tolist()
    torch.testing.assert_close(actual.topk_weights.cpu(), expected.topk_weights)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 0.0])
def test_route_gives_distinct_real_experts_whatever_the_logits(value):
    logits = torch.full((2, 6), value, device=DEVICE)
    by_sigmoid = TRITON.route_by_sigmoid(logits, logits[0], GroupLimit(3, 2), 3, True, 1.0)
    topk_ids = TRITON.route(logits, 3, True).experts.tolist() + by_sigmoid.experts.tolist()
    assert all(len(set(row)) == 3 and set(row) <= set(range(6)) for row in topk_ids)


@pytest.mark.parametrize(
    ("experts", "limit", "k", "normalize"),
    [(256, (8, 4), 8, True), (160, (1, 1), 8, True), (15, (5, 2), 5, False)],
)
def test_route_by_sigmoid(experts, limit, k, normalize):
    logits, bias = normal(7, experts, dtype=torch.float32), normal(experts, dtype=torch.float32) / 4 - 1
    settings = (GroupLimit(*limit), k, normalize, 2.5)
    actual = TRITON.route_by_sigmoid(logits, bias, *settings)
    expected = REFERENCE.route_by_sigmoid(to_reference(logits), to_reference(bias), *settings)
    assert actual.experts.tolist() == expected.experts.tolist()
    torch.testing.assert_close(actual.topk_weights.cpu(), expected.topk_weights)


@pytest.mark.parametrize(("tokens", "experts", "k"), [(33, 5, 3), (256, 3, 1), (2500, 9, 8), (4097, 2, 2)])
def test_group_by_expert(tokens, experts, k):
    topk_ids = normal(tokens, experts, dtype=torch.float32).topk(k).indices.int()
    groups = routing_gpu.group_by_expert(
        topk_ids, experts + 1, torch.tensor([tokens - 3], device=DEVICE).int()
    )
    for expert, (pairs, count) in enumerate(zip(*groups, strict=True)):
        assert pairs[:count].tolist() == (topk_ids[:-3].flatten() == expert).nonzero()[:, 0].tolist()


@pytest.mark.parametrize("per_pair", [False, True])
@pytest.mark.parametrize(("tokens", "rows", "columns"), [(1, 100, 72), (23, 192, 128), (150, 130, 64)])
def test_sixteen_bit_experts(tokens, rows, columns, per_pair):
    weight = normal(5, rows, columns)
    routing = TRITON.route(normal(tokens, 5, dtype=torch.float32), 2, True)
    inputs = normal(tokens * (1 + per_pair), columns)
    expected = TorchLinear(to_reference(weight)).forward_experts(to_reference(inputs), to_reference(routing))
    assert_close(TritonLinear(weight).forward_experts(inputs, routing), expected)


@pytest.mark.parametrize("group", [None, 32, 128])
@pytest.mark.parametrize(("tokens", "rows"), [(1, 72), (40, 136), (150, 264)])
def test_triton_gemms_in_sixteen_bits_and_awq(tokens, rows, group):
    weights = normal(3, rows, 256)
    inputs = normal(tokens, 256)
    stored = [weights]
    routing = TRITON.route(normal(tokens, 3, dtype=torch.float32), 1, True)
    if group:
        packed = [encode_awq(weight.cpu(), group) for weight in weights]
        stored = [torch.stack([tensors[name] for tensors in packed]).to(DEVICE) for name in packed[0]]
        weights = torch.stack([decode_awq(**tensors) for tensors in packed])
    layer = TritonLinear(*stored)
    expected = TorchLinear(to_reference(weights))
    assert_close(layer.forward(inputs), to_reference(inputs) @ to_reference(weights[0]).T)
    assert_close(
        layer.forward_experts(inputs, routing),
        expected.forward_experts(to_reference(inputs), to_reference(routing)),
    )


@pytest.mark.parametrize(("tokens", "rows", "columns"), [(1, 72, 256), (40, 136, 80), (150, 264, 576)])
def test_triton_gemms_in_fp8(tokens, rows, columns):
    codes = (100 * normal(3, rows, columns)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = torch.rand(3, rows, device=DEVICE) / 100
    inputs = normal(tokens, columns)
    routing = TRITON.route(normal(tokens, 3, dtype=torch.float32), 1, True)
    layer = TritonLinear(codes, scales=scales)
    weights = (codes.float() * scales[..., None]).cpu()
    assert_close(layer.forward(inputs), to_reference(inputs) @ weights[0].T)
    expected = TorchLinear(weights).forward_experts(to_reference(inputs), to_reference(routing))
    assert_close(layer.forward_experts(inputs, routing), expected)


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
    actual = torch.empty(12, dtype=torch.int32, device=DEVICE)
    expected = torch.empty(12, dtype=torch.int32)
    TRITON.sample(logits, temperatures, keys, actual)
    REFERENCE.sample(to_reference(logits), to_reference(temperatures), to_reference(keys), expected)
    assert actual.tolist() == expected.tolist() and actual.tolist()[:4] == [17, -1, -1, -1]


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


def naive_attention(queries, cache, plan, rows):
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
        page, offset = torch.tensor(slots).T
        keys, values = (
            part[page, :, offset].repeat_interleave(len(query) // part.shape[1], 1) for part in cache
        )
        out.append(
            torch.einsum("ht,thd->hd", (torch.einsum("hd,thd->ht", query, keys) * 0.2).softmax(1), values)
        )
    return torch.stack(out)


SCENARIOS = {
    "unshared": ([], [(None, 1), (None, 16), (None, 17), (None, 150)]),
    "two prefixes": ([5, 37], [(1, 3), (0, 40), (None, 9), (1, 16), (0, 1)] + [(1, 2)] * 22),
    "long suffixes": ([20], [(0, 700), (0, 5), (None, 1203)]),
}
HEADS = [(9, 3, 64), (8, 1, 128), (2, 2, 64)]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"), [*HEADS, pytest.param(4, 2, 256, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_decode_attention(scenario, heads, kv_heads, dim):
    plan = random_plan(*SCENARIOS[scenario])
    rows = SCENARIOS[scenario][1]
    cache = LayerCache(normal(400, kv_heads, PAGE_SIZE, dim), normal(400, kv_heads, PAGE_SIZE, dim))
    size = len(rows) + (150 if ON_GPU and scenario == "two prefixes" else 2)
    queries = normal(size, heads, dim)
    out = torch.full((size, heads, dim), torch.nan, device=DEVICE, dtype=DTYPE)
    live = to_reference(queries[: len(rows)])
    expected = naive_attention(live, to_reference(cache), plan, rows)
    reference = TorchAttention(kv_heads, 0.2).prepare(plan, len(rows))(live, to_reference(cache))
    torch.testing.assert_close(reference, expected, atol=1e-5, rtol=1e-4)
    for row, length in enumerate(plan.suffixes.lengths):  # what an earlier request may have left behind
        for part in cache:
            part[plan.suffixes.pages_of(row)[-1], :, (length - 1) % PAGE_SIZE + 1 :] = torch.nan
    CascadeAttention(cache.keys, heads, 0.2, size, 128).prepare(plan, size)(queries, cache, out)
    assert_close(out[: len(rows)], expected)
    assert not out[len(rows) :].any()


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), HEADS[:2])
def test_prefill_beside_decode_rows(heads, kv_heads, dim, device):
    rows = [(0, 5), (0, 20), (None, 3)]
    plan = random_plan([4], rows, [(1, 1), (33, 33), (300, 7), (64, 16)])
    cache = LayerCache(*(normal(400, kv_heads, PAGE_SIZE, dim) for _ in range(2)))
    queries = normal(60, heads, dim)
    if device == "cpu":
        actual = TorchAttention(kv_heads, 0.2).prepare(plan, 3)(to_reference(queries), to_reference(cache))
    else:
        from nibbleflow.kernels.attention.flashinfer_gpu import GpuAttention, PrefillAttention

        prompts = PrefillAttention(queries.device, heads, kv_heads, dim, 0.2)
        actual = GpuAttention(prompts, CascadeAttention(cache.keys, heads, 0.2, 3, 128)).prepare(plan, 3)(
            queries, cache
        )
    assert_close(actual, naive_attention(to_reference(queries), to_reference(cache), plan, rows))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"), [*HEADS[:2], pytest.param(4, 2, 256, marks=pytest.mark.gpu)]
)
def test_deterministic_attention(heads, kv_heads, dim):
    rows = [(0, 5), (1, 70), (None, 3), (0, 64), (1, 1)]
    plan = random_plan([4, 7], rows, [(1, 1), (33, 33), (140, 7)])
    cache = LayerCache(*(normal(400, kv_heads, PAGE_SIZE, dim) for _ in range(2)))
    queries = normal(46, heads, dim)
    expected = naive_attention(to_reference(queries), to_reference(cache), plan, rows)
    torch.testing.assert_close(
        TokenwiseAttention(kv_heads, 0.2).prepare(plan, 5)(to_reference(queries), to_reference(cache)),
        expected,
        atol=1e-5,
        rtol=1e-4,
    )
    attention = DeterministicAttention(cache.keys, heads, 0.2, 64, 128, 64)
    assert_close(actual := attention.prepare(plan, 5)(queries, cache), expected)
    if ON_GPU:
        positions = np.concatenate([np.zeros(6, int), np.arange(33), np.arange(133, 140)])
        as_rows = as_decode_only(ModelInputs(positions, positions, positions, plan)).attention
        assert torch.equal(attention.prepare(as_rows, 46)(queries, cache), actual)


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
    tables = cascade_plan.plan_cascade(plan, count, tile_rows, target_items)
    read = [
        tables.pages[first : first - (-tokens // PAGE_SIZE)].tolist()
        for first, tokens, _, _ in tables.row_table
    ]
    written = []
    for first, size, page, pages, partial in tables.items.reshape(-1, 5)[: tables.num_items[0]]:
        assert 0 < size <= tile_rows and pages > 0
        for row in tables.members[first : first + size]:
            read[row] += tables.pages[page : page + pages].tolist()
            written.append(tables.row_table[row, 2] + partial)
    for row in range(count):
        prefix = [shared.pages_of(g) for g, rows in enumerate(groups) if row in rows]
        assert sorted(read[row]) == np.concatenate([own.pages_of(row), *prefix]).tolist()
    assert sorted(written) == list(range(tables.row_table[:, 3].sum()))
    assert len(written) <= cascade_plan.max_partials(count, target_items, tile_rows)
