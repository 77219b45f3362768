"""The small Triton kernels and the GEMMs against their torch references."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from nibbleflow.engine.batch import dummy_inputs, list_runs
from nibbleflow.kernels import routing_gpu, sampling
from nibbleflow.kernels.delta_net import NO_STATE, Decay, LayerState, Runs
from nibbleflow.kernels.gemm import router_gpu
from nibbleflow.kernels.gemm.expert_blocks_gpu import expert_blocks
from nibbleflow.kernels.gemm.linear import TorchLinear
from nibbleflow.kernels.gemm.linear_gpu import TritonLinear
from nibbleflow.kernels.latent import LatentRope
from nibbleflow.kernels.rope import PAGE_SIZE, LayerCache, QkvEpilogue
from nibbleflow.kernels.routing import GroupLimit
from nibbleflow.models.caches import StateShape
from tests.support.formats import decode_awq, encode_awq
from tests.support.kernels import DEVICE, REFERENCE, TRITON, assert_close, normal, to_reference

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning"),
    pytest.mark.usefixtures("seeded"),
]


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
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_act_and_mul(width, experts, activation):
    relative_scales = normal(experts, 2, dtype=torch.float32) if experts else None
    topk_ids = torch.randint(6, (7, 2), device=DEVICE, dtype=torch.int32) if experts == 6 else None
    arguments = [normal(14, 2 * width), relative_scales, topk_ids, activation]
    assert_close(TRITON.act_and_mul(*arguments), REFERENCE.act_and_mul(*map(to_reference, arguments)))


def test_soft_cap_keeps_broken_logits_broken():
    logits = 40 * normal(3, 5000, dtype=torch.float32)
    logits[0, :2] = torch.tensor([torch.inf, torch.nan])
    expected = to_reference(logits)
    TRITON.soft_cap(logits, 30.0)
    REFERENCE.soft_cap(expected, 30.0)
    torch.testing.assert_close(logits.cpu(), expected, atol=2e-5, rtol=0, equal_nan=True)
    assert expected[0, :2].isnan().all() and expected[1:].abs().max() <= 30


@pytest.mark.parametrize(
    ("width", "settings"),
    [
        (14, {"has_gates": True}),
        (9, {"normalizes_values": True}),
        (7, {"normalizes_values": True, "has_values": False}),
    ],
)
def test_rope_with_gates_or_normalized_values(width, settings):
    scales = normal(1, 2 if width == 7 else 3, dtype=torch.float32)
    epilogue = QkvEpilogue(scales, None, normal(128), 1e-2, normal(50, 16, dtype=torch.float32), **settings)
    assert_rope_matches(normal(6, width * 64), epilogue, 2, 64)


def assert_rope_matches(qkv, epilogue, kv_heads, dim):
    positions, slots = (torch.randperm(48, device=DEVICE)[:6].int() for _ in range(2))
    cache = LayerCache(normal(3, kv_heads, PAGE_SIZE, dim), normal(3, kv_heads, PAGE_SIZE, dim))
    arguments = [qkv, epilogue, positions, slots, cache]
    copies = list(map(to_reference, arguments))
    assert_close(TRITON.rope_and_store_kv(*arguments), REFERENCE.rope_and_store_kv(*copies))
    assert_close(cache.keys, copies[-1].keys)
    assert_close(cache.values, copies[-1].values)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "extras"), [(9, 3, 64, False), (32, 4, 128, True), (7, 1, 64, True)]
)
@pytest.mark.parametrize("rotary_share", [1, 0.5, 0.75])
def test_rope_and_store_kv(heads, kv_heads, dim, extras, rotary_share):
    width = (heads + 2 * kv_heads) * dim
    optional = [normal(1, 3, dtype=torch.float32), normal(width), normal(2 * dim)] if extras else [None] * 3
    epilogue = QkvEpilogue(*optional, 1e-2, normal(50, int(dim * rotary_share), dtype=torch.float32))
    assert_rope_matches(normal(6, width), epilogue, kv_heads, dim)


@pytest.mark.parametrize(("heads", "width", "gate_width"), [(9, 48, 48), (4, 256, 256), (1, 2000, 1)])
@pytest.mark.parametrize("has_norm", [False, True])
def test_apply_gate(heads, width, gate_width, has_norm):
    gates = normal(5, 2 * heads + 3, gate_width)[:, 1 : 2 * heads : 2]
    extras = [normal(2, dtype=torch.float32)[1], normal(width), 1e-2] if has_norm else []
    arguments = [normal(5, heads, width), gates, *extras]
    assert_close(TRITON.apply_gate(*arguments), REFERENCE.apply_gate(*map(to_reference, arguments)))


def delta_net_step(shape):
    """Return runs that have no state, keep theirs, share a snapshot or write one, and the states."""
    lengths = torch.tensor([1, 1, 1, 1, 2, 70])
    slots = [[1, 1], [7, 2], [NO_STATE, NO_STATE], [7, 3], [4, 4], [NO_STATE, 6]]
    table = torch.cat([(lengths.cumsum(0) - lengths)[:, None], lengths[:, None], torch.tensor(slots)], dim=1)
    state = LayerState(normal(8, *shape.conv), normal(8, *shape.recurrent, dtype=torch.float32))
    for states in state:
        states[NO_STATE] = 0
    return Runs(table.to(DEVICE, torch.int32), 4), state


@pytest.mark.parametrize("shape", [StateShape(4, 2, 24, 48, 3), StateShape(1, 1, 128, 128, 4)])
def test_delta_net(shape):
    runs, state = delta_net_step(shape)
    inputs = normal(76, shape.channels + 64)[:, :-64]
    conv = [inputs, normal(2, dtype=torch.float32)[1], normal(shape.channels, shape.conv_width), runs, state]
    decay = Decay(*(normal(shape.heads, dtype=torch.float32) - 2 for _ in range(2)))
    rule = [inputs.contiguous(), normal(76, 2 * shape.heads), decay, runs, state]
    for kernel, arguments, part in (("causal_conv", conv, 0), ("gated_delta_rule", rule, 1)):
        copies = list(map(to_reference, arguments))
        assert_close(getattr(TRITON, kernel)(*arguments), getattr(REFERENCE, kernel)(*copies))
        assert_close(state[part], copies[-1][part])
        assert not state[part][NO_STATE].any()


def test_delta_net_takes_prompts_as_a_graph_lists_them():
    shape = StateShape(2, 1, 16, 32, 4)
    _, state = delta_net_step(shape)
    step = dummy_inputs(2, num_prefills=2)._replace(
        state_sources=np.array([1, 7, NO_STATE, 4]), state_targets=np.array([1, 2, 3, 4])
    )
    eager = Runs(torch.tensor(list_runs(step)).int(), 2)
    graphed = Runs(torch.tensor(list_runs(step, 40)).to(DEVICE, torch.int32), 40)
    inputs = normal(40, shape.channels)
    conv = [inputs, None, normal(shape.channels, shape.conv_width)]
    decay = Decay(*(normal(shape.heads, dtype=torch.float32) - 2 for _ in range(2)))
    for kernel, arguments in (("causal_conv", conv), ("gated_delta_rule", [inputs, normal(40, 4), decay])):
        expected_state = to_reference(state)
        expected = getattr(REFERENCE, kernel)(*map(to_reference, arguments), eager, expected_state)
        actual = getattr(TRITON, kernel)(*arguments, graphed, state)
        assert_close(actual[:34], expected[:34])
        assert actual.isfinite().all()
        for part, expected_part in zip(state, expected_state, strict=True):
            assert_close(part, expected_part)


@pytest.mark.parametrize(("heads", "is_interleaved"), [(3, True), (20, False)])
def test_rope_and_store_latent(heads, is_interleaved):
    positions, slots = (torch.randperm(48, device=DEVICE)[:6].int() for _ in range(2))
    cache = LayerCache(normal(3, 1, PAGE_SIZE, 64), normal(3, 1, PAGE_SIZE, 512))
    rope = LatentRope(normal(50, 64, dtype=torch.float32), is_interleaved)
    inputs = [normal(6, heads, 96)[..., 32:], normal(6, 576)[:, 512:], normal(6, 512), rope, positions, slots]
    arguments = [*inputs, cache, normal(6, heads, 576)[..., 512:]]
    copies = list(map(to_reference, arguments))
    TRITON.rope_and_store_latent(*arguments)
    REFERENCE.rope_and_store_latent(*copies)
    for actual, expected in zip([*cache, arguments[-1]], [*copies[-2], copies[-1]], strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(("tokens", "n", "k", "is_transposed"), [(1, 512, 48, True), (70, 48, 512, False)])
def test_per_head_gemm(tokens, n, k, is_transposed):
    weight = normal(3, k + 16, n)[:, :k].mT if is_transposed else normal(3, n + 16, k)[:, 16:]
    arguments = [normal(tokens, 3, k + 64)[..., :k], weight, normal(tokens, 3, n + 64)[..., :n]]
    copies = list(map(to_reference, arguments))
    TRITON.per_head_gemm(*arguments)
    REFERENCE.per_head_gemm(*copies)
    assert_close(arguments[-1], copies[-1])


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
    by_sigmoid = TRITON.route_in_groups(logits, logits[0], GroupLimit(3, 2), 3, True, 1.0)
    topk_ids = TRITON.route(logits, 3, True).experts.tolist() + by_sigmoid.experts.tolist()
    assert all(len(set(row)) == 3 and set(row) <= set(range(6)) for row in topk_ids)


@pytest.mark.parametrize(
    ("experts", "limit", "k", "normalize"),
    [(256, (8, 4), 8, True), (160, (1, 1), 8, True), (15, (5, 2), 5, False)],
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_route_in_groups(experts, limit, k, normalize, has_bias):
    logits, bias = normal(7, experts, dtype=torch.float32), normal(experts, dtype=torch.float32) / 4 - 1
    bias = bias if has_bias else None
    settings = (GroupLimit(*limit), k, normalize, 2.5)
    actual = TRITON.route_in_groups(logits, bias, *settings)
    expected = REFERENCE.route_in_groups(to_reference(logits), to_reference(bias), *settings)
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


@pytest.mark.parametrize(("tokens", "block_m"), [(1, 16), (33, 24), (700, 128)])
def test_expert_blocks(tokens, block_m):
    topk_ids = normal(tokens, 5, dtype=torch.float32).topk(2).indices.int() + 1  # the first and last get none
    blocks = expert_blocks(routing_gpu.group_by_expert(topk_ids, 7), 2 * tokens, block_m)
    sorted_ids = []
    expert_ids = []
    for expert in range(7):
        pairs = (topk_ids.flatten() == expert).nonzero()[:, 0].tolist()
        sorted_ids += pairs + [2 * tokens] * (-len(pairs) % block_m)
        expert_ids += [expert] * (len(sorted_ids) // block_m - len(expert_ids))
    assert blocks.sorted_ids[: int(blocks.num_tokens_padded)].tolist() == sorted_ids
    assert blocks.expert_ids[: len(expert_ids)].tolist() == expert_ids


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


def assert_same_bits_in_any_batch(inputs, weight, counts):
    whole = router_gpu.deterministic_logits(inputs, weight)
    for count in counts:
        assert torch.equal(
            router_gpu.deterministic_logits(inputs[7 : 7 + count], weight), whole[7 : 7 + count]
        )


@pytest.mark.gpu
def test_every_tile_gives_a_row_the_same_bits():
    inputs = normal(2500, 2048)
    for weight in (normal(128, 2048), normal(20_001, 2048)):
        assert_same_bits_in_any_batch(inputs, weight, (1, 16, 17, 64, 65, 300))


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


@pytest.mark.parametrize("vocabulary", [260, 9001])
def test_log_normalizers(vocabulary):
    logits = 5 * normal(7, vocabulary, dtype=torch.float32)
    logits[1, 3:] = -torch.inf
    logits[5, -3] = torch.nan
    rows = torch.tensor([6, 1, 0, 3, 5], device=DEVICE)
    temperatures = torch.tensor([1, 0.7, 1e-4, 9, 1], device=DEVICE)
    actual = TRITON.log_normalizers(logits, rows, temperatures)
    assert actual[4, 1].isnan()
    assert torch.equal(TRITON.log_normalizers(logits, rows[:1], temperatures[:1]), actual[:1])
    arguments = [to_reference(each) for each in (logits, rows[:4], temperatures[:4])]
    scaled = arguments[0][arguments[1]].double() / arguments[2][:, None]
    references = [sampling.log_normalizers(*arguments), sampling.deterministic_log_normalizers(*arguments)]
    for largest, log_sums in (each.T for each in [actual[:4].cpu(), *references]):
        assert torch.equal(largest, arguments[0][arguments[1]].amax(1))
        torch.testing.assert_close(log_sums, -scaled.log_softmax(1).amax(1).float(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("tokens", "experts", "width"),
    [(1, 128, 2048), (3, 5, 100), (40, 64, 576), (700, 60, 2824), (1100, 1, 4096)],
)
def test_router_logits(tokens, experts, width):
    inputs, weight = normal(tokens, width), normal(experts, width)
    expected = to_reference(inputs) @ to_reference(weight).T
    assert_close(TRITON.compute_logits(inputs, weight), expected, gpu_tolerance=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("experts", "width"), [(128, 2048), (60, 200), (256, 7168)])
def test_deterministic_router_logits_are_right_and_have_the_same_bits_in_any_batch(experts, width):
    inputs, weight = normal(3000, width), normal(experts, width)
    whole = router_gpu.deterministic_logits(inputs, weight)
    assert_close(whole, to_reference(inputs) @ to_reference(weight).T, gpu_tolerance=1e-3)
    assert_same_bits_in_any_batch(inputs, weight, (1, 9, 300))
