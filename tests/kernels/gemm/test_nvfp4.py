"""NVFP4 GEMMs on the GPU against fp32 GEMMs with independently decoded weights."""

import pytest
import torch

from nibbleflow.kernels.activation import act_and_mul
from nibbleflow.kernels.gemm.linear import TorchLinear
from nibbleflow.kernels.gemm.nvfp4_layout import Nvfp4Shape, Nvfp4Tensors
from nibbleflow.kernels.portability import uses_portable_kernels
from tests.support.formats import decode_nvfp4

pytestmark = pytest.mark.gpu
hopper_only = pytest.mark.skipif(uses_portable_kernels(), reason="tests the kernels for Hopper")


def make_layer(shape, codes=None, scales=None, global_scale=None, is_portable=False):
    from nibbleflow.kernels.gemm import humming_gpu, nvfp4_gpu, repack_gpu
    from nibbleflow.kernels.gemm.portable_gpu import PortableNvfp4Linear

    torch.manual_seed(0)
    size = (shape.experts or 1, shape.rows)
    if codes is None:
        codes = torch.randint(256, (*size, shape.columns // 2), device="cuda", dtype=torch.uint8)
        scales = torch.randint(90, 127, (*size, shape.columns // 16), device="cuda", dtype=torch.uint8)
        global_scale = torch.rand(size[0], device="cuda") * 1e-4 + 1e-5
    scales = scales.view(torch.float8_e4m3fn)
    relative_scales = torch.rand(size[0], 2, device="cuda") + 0.2
    repacked = (humming_gpu if is_portable else repack_gpu).repack(shape, codes, scales)
    linear = PortableNvfp4Linear if is_portable else nvfp4_gpu.Nvfp4Linear
    layer = linear(shape, Nvfp4Tensors(*repacked, global_scale, relative_scales))
    return layer, decode_nvfp4(codes, scales, global_scale[:, None, None])


def assert_close_and_repeatable(gemm, expected):
    actual = gemm()
    torch.testing.assert_close(actual.float(), expected, rtol=0.012, atol=0.02 * float(expected.std()))
    assert all(torch.equal(gemm(), actual) for _ in range(5))


@hopper_only
@pytest.mark.parametrize(
    ("rows", "columns"), [(960, 576), (576, 4304), (4304, 960), (2048, 4096), (9000, 2320)]
)
def test_dense(rows, columns):
    layer, weight = make_layer(Nvfp4Shape(0, rows, columns))
    for tokens in (1, 2, 7, 8, 9, 16, 17, 32, 33, 64, 100, 257, 640, 1209, 2048, 5000):
        inputs = torch.randn(tokens, columns, device="cuda").bfloat16()
        assert_close_and_repeatable(lambda x=inputs: layer.forward(x), inputs.float() @ weight[0].T)


@hopper_only
@pytest.mark.parametrize(("rows", "columns"), [(960, 576), (2048, 4096), (576, 4304)])
def test_deterministic_mode_gives_a_row_the_same_bits_in_any_batch(rows, columns):
    from nibbleflow.kernels.gemm.nvfp4_gpu import Nvfp4Linear

    ordinary, _ = make_layer(Nvfp4Shape(0, rows, columns))
    layer = Nvfp4Linear(ordinary.shape, ordinary.tensors, deterministic=True)
    inputs = torch.randn(5000, columns, device="cuda").bfloat16()
    whole = layer.forward(inputs)
    for tokens in (1, 9, 33, 100, 257, 640, 1209):
        assert torch.equal(layer.forward(inputs[7 : 7 + tokens]), whole[7 : 7 + tokens])
    assert torch.equal(torch.cat([layer.forward(row) for row in inputs[:200].split(1)]), whole[:200])


@hopper_only
@pytest.mark.parametrize(("rows", "columns"), [(1536, 2048), (2048, 768), (1152, 2576)])
def test_deterministic_experts_have_the_same_bits_whether_or_not_they_are_grouped(rows, columns):
    from nibbleflow.kernels.gemm.nvfp4_gpu import Nvfp4Linear
    from nibbleflow.kernels.routing_gpu import route

    ordinary, _ = make_layer(Nvfp4Shape(16, rows, columns))
    layer = Nvfp4Linear(ordinary.shape, ordinary.tensors, deterministic=True)
    for tokens in (40, 2000):
        inputs = torch.randn(tokens, columns, device="cuda").bfloat16()
        grouped = route(torch.randn(tokens, 16, device="cuda"), 4, True)
        for forward in (layer.forward_experts, layer.forward_experts_silu):
            assert torch.equal(forward(inputs, grouped), forward(inputs, grouped._replace(groups=None)))


@hopper_only
@pytest.mark.parametrize(
    ("experts", "k", "rows", "columns"),
    [(128, 8, 1536, 2048), (128, 8, 2048, 768), (5, 3, 576, 960), (60, 4, 1152, 208), (300, 1, 136, 16)],
)
def test_experts(experts, k, rows, columns):
    from nibbleflow.kernels.routing_gpu import route

    layer, weight = make_layer(Nvfp4Shape(experts, rows, columns))
    for tokens in (1, 3, 8, 9, 16, 64, 130, 400, 768, 1209, 4000):
        lopsided = torch.randn(tokens, experts, device="cuda") + torch.linspace(0, 2, experts, device="cuda")
        routing = route(lopsided, k, True)
        inputs = torch.randn(tokens * (k if rows > columns else 1), columns, device="cuda").bfloat16()
        expected = TorchLinear(weight).forward_experts(inputs.float(), routing)
        assert_close_and_repeatable(lambda x=inputs, r=routing: layer.forward_experts(x, r), expected)
        if (activated := layer.forward_experts_silu(inputs, routing)) is not None:
            expected = act_and_mul(expected, layer.relative_scales, routing.experts)
            torch.testing.assert_close(
                activated.float(), expected, rtol=0.03, atol=0.02 * float(expected.std())
            )
    assert (activated is not None) == (rows % 128 == 0)


@hopper_only
@pytest.mark.parametrize(
    "kernel", ["gemv", "skinny", "skinny, two octets", "humming", "dequantized", "grouped", "experts' gemv"]
)
def test_every_scale_times_every_code_is_exact(kernel):
    from nibbleflow.kernels.routing_gpu import route

    def forward(inputs):
        if layer.shape.experts:
            routing = route(torch.zeros(len(inputs), 1, device="cuda"), 1, True)
            return layer.forward_experts(
                inputs, routing if kernel == "grouped" else routing._replace(groups=None)
            )
        return layer.dequantized_gemm(inputs) if kernel == "dequantized" else layer.forward(inputs)

    codes = (torch.arange(0, 16, 2) + 16 * torch.arange(1, 16, 2)).repeat(1, 128, 8).to("cuda", torch.uint8)
    scales = (torch.arange(128) % 127).view(1, 128, 1).repeat(1, 1, 8).to("cuda", torch.uint8)
    layer, weight = make_layer(
        Nvfp4Shape(int(kernel in ("grouped", "experts' gemv")), 128, 128),
        codes,
        scales,
        torch.ones(1, device="cuda"),
    )
    assert len(weight[0, :, :16].unique(dim=0)) == 127
    for inputs in torch.eye(128, device="cuda").split(
        {"gemv": 1, "skinny": 8, "skinny, two octets": 16}.get(kernel, 64)
    ):
        assert torch.equal(forward(inputs.bfloat16()).float(), inputs @ weight[0].T)


@pytest.mark.parametrize(
    ("experts", "rows", "columns"),
    [(0, 960, 576), (0, 576, 4304), (0, 2048, 4096), (128, 1536, 2048), (128, 2048, 768), (5, 1152, 208)],
)
def test_the_portable_gemms_are_right_and_give_a_row_the_same_bits_in_any_batch(experts, rows, columns):
    from nibbleflow.kernels.routing_gpu import route

    layer, weight = make_layer(Nvfp4Shape(experts, rows, columns), is_portable=True)
    inputs = torch.randn(5000, columns, device="cuda").bfloat16()
    logits = torch.randn(5000, experts, device="cuda")

    def forward(linear, inputs):
        if not experts:
            return linear.forward(inputs)
        return linear.forward_experts(inputs, route(logits[: len(inputs)], 4, True, always_group=True))

    expected = forward(TorchLinear(weight if experts else weight[0]), inputs.float())
    assert_close_and_repeatable(lambda: forward(layer, inputs), expected)
    whole = forward(layer, inputs)
    for tokens in (1, 9, 33, 100, 257, 1209):
        part = forward(layer, inputs[:tokens])
        assert torch.equal(part, whole[: len(part)])


@pytest.mark.parametrize("shape", [Nvfp4Shape(0, 960, 576), Nvfp4Shape(5, 1152, 208)])
def test_the_start_notices_a_card_on_which_the_portable_gemm_is_wrong(shape, monkeypatch):
    from nibbleflow.engine.backends import portable_check
    from nibbleflow.errors import NibbleflowError

    portable_check.compile_and_check(shape, True, torch.device("cuda"))
    repack = portable_check.repack
    monkeypatch.setattr(
        portable_check, "repack", lambda shape, codes, scales: repack(shape, codes ^ 8, scales)
    )
    with pytest.raises(NibbleflowError, match="weights is wrong by"):
        portable_check.compile_and_check(shape, True, torch.device("cuda"))
