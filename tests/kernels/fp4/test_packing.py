"""Scale search and packing: torch against brute force, and the GPU kernel against torch."""

import pytest
import torch

from nibbleflow.kernels.fp4 import packing
from nibbleflow.kernels.fp4.rounding import global_scale_for
from nibbleflow.quantize.recipes import gptq
from tests.support.formats import decode_nvfp4

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def awkward_weights(columns):
    torch.manual_seed(columns)
    weight = torch.randn(3, 37, columns) * torch.logspace(-7, 0, 37)[:, None]
    weight[0, 0, :16] = 1e3
    weight[0, 1, :16] = 1e-6
    weight[0, 2, :16] = 0
    weight[2] = 0
    weight[1, 0, :16] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5] * 2) * 448  # ties, at scale 448
    weight = weight.bfloat16()
    return weight, global_scale_for(weight.float().abs().amax(dim=(1, 2))), torch.rand(3, columns) + 0.01


def block_errors(weight, codes, scales, global_scale, importance):
    difference = decode_nvfp4(codes, scales, global_scale[:, None, None]) - weight
    return (difference.square() * importance[:, None]).unflatten(2, (-1, 16)).sum(dim=3)


def test_the_kernel_reads_matrices_that_lie_apart():
    from nibbleflow.kernels.fp4 import packing_gpu

    weight, global_scale, _ = awkward_weights(48)
    actual = packing_gpu.pack(weight.to(DEVICE)[:, 5:], global_scale.to(DEVICE), None)
    for tensor, expected in zip(actual, packing.pack(weight[:, 5:], global_scale, None), strict=True):
        assert torch.equal(tensor.cpu().view(torch.uint8), expected.view(torch.uint8))


def test_rounding_is_to_the_nearest_value_and_ties_are_even():
    values = torch.linspace(-8, 8, 4001) + 1e-4
    nearest = GRID[(values.abs()[:, None] - GRID).abs().argmin(dim=1)] * values.sign()
    assert torch.equal(packing.round_to_e2m1(values), nearest)
    assert packing.round_to_e2m1((GRID[1:] + GRID[:-1]) / 2).tolist() == [0, 1, 1, 2, 2, 4, 4]


def test_the_search_beats_max_scaling_in_every_block_and_nearly_matches_all_126_scales():
    torch.manual_seed(0)
    weight = torch.randn(1, 64, 64)
    importance = torch.rand(1, 64) + 0.5
    global_scale = global_scale_for(weight.abs().amax(dim=(1, 2)), 256)
    max_scaled, searched = (
        block_errors(weight, *packing.pack(weight, global_scale, column_importance), global_scale, importance)
        for column_importance in (None, importance)
    )
    all_scales = [
        torch.full((1, 64, 4), byte, dtype=torch.uint8).view(torch.float8_e4m3fn) for byte in range(1, 127)
    ]
    best = torch.stack(
        [
            block_errors(weight, packing.encode(weight, s, global_scale), s, global_scale, importance)
            for s in all_scales
        ]
    )
    assert (searched <= max_scaled * 1.0001).all() and searched.sum() < 1.01 * best.amin(
        dim=0
    ).sum() < 0.8 * max_scaled.sum()


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("columns", [16, 576, pytest.param(4304, marks=pytest.mark.slow)])
def test_the_gpu_kernel(columns):
    packing_gpu = pytest.importorskip("nibbleflow.kernels.fp4.packing_gpu")
    weight, global_scale, importance = awkward_weights(columns)

    def fused(column_importance):
        inputs = (weight if DEVICE == "cuda" else weight.float(), global_scale, column_importance)
        return [out.cpu() for out in packing_gpu.pack(*(t if t is None else t.to(DEVICE) for t in inputs))]

    for actual, expected in zip(fused(None), packing.pack(weight, global_scale, None), strict=True):
        assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))
    actual, expected = (
        block_errors(weight, *packed, global_scale, importance)
        for packed in (fused(importance), packing.pack(weight, global_scale, importance))
    )
    assert actual.isfinite().all()
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)  # two scales may tie


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(("kernel", "kernel_device"), [("gptq_panel", "cpu"), ("gptq_panel_gpu", DEVICE)])
def test_error_propagation_is_gptq_as_published(kernel, kernel_device):
    """The reference rounds one column at a time, and updates the inverse Hessian by elimination."""
    torch.manual_seed(0)
    weight = torch.randn(2, 40, 80)
    inputs = torch.randn(2, 300, 80) @ torch.randn(80, 80)
    hessian = inputs.mT @ inputs
    scales = torch.rand(2, 40, 5) * 0.3 + 0.3
    lower = gptq._cholesky(hessian, gptq.DAMPING).double()
    expected = weight.double()
    inverses = (lower @ lower.mT).inverse()
    for matrix, inverse, matrix_hessian, matrix_scales in zip(
        expected, inverses, hessian, scales, strict=True
    ):
        for column in matrix_hessian.diagonal().argsort(descending=True).tolist():
            scale = matrix_scales[:, column // 16]
            error = matrix[:, column] - packing.round_to_e2m1(matrix[:, column].float() / scale) * scale
            matrix -= error[:, None] * inverse[column] / inverse[column, column]
            inverse -= inverse[:, column, None] * inverse[column] / inverse[column, column]
    round_panel = pytest.importorskip(f"nibbleflow.kernels.fp4.{kernel}").round_panel
    actual = gptq.round_with_error_propagation(
        weight.to(kernel_device),
        hessian.to(kernel_device),
        scales.to(kernel_device),
        round_panel,
        gptq.regularization_for(300),
    )
    torch.testing.assert_close(actual.cpu(), expected.float())
