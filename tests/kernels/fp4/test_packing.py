"""Scale search and packing: the torch form against brute force, and the GPU kernel against the torch form."""

import pytest
import torch

from nibbleflow.kernels.fp4 import packing
from nibbleflow.quantize.recipes import gptq
from nibbleflow.quantize.recipes.solve import scale_for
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
    return weight, scale_for(weight.float().abs().amax(dim=(1, 2))), torch.rand(3, columns) + 0.01


def block_errors(weight, codes, scales, global_scale, importance):
    missed = decode_nvfp4(codes, scales, global_scale[:, None, None]) - weight
    return (missed.square() * importance[:, None]).unflatten(2, (-1, 16)).sum(dim=3)


def test_rounding_is_to_the_nearest_value_and_ties_are_even():
    values = torch.linspace(-8, 8, 4001) + 1e-4
    nearest = GRID[(values.abs()[:, None] - GRID).abs().argmin(dim=1)] * values.sign()
    assert torch.equal(packing.nearest_value(values), nearest)
    assert packing.nearest_value((GRID[1:] + GRID[:-1]) / 2).tolist() == [0, 1, 1, 2, 2, 4, 4]


def test_the_search_beats_max_scaling_in_every_block_and_nearly_matches_all_126_scales():
    torch.manual_seed(0)
    weight = torch.randn(1, 64, 64)
    importance = torch.rand(1, 64) + 0.5
    outer = scale_for(weight.abs().amax(dim=(1, 2)), 256)
    plain, searched = (
        block_errors(weight, *packing.pack(weight, outer, counts), outer, importance)
        for counts in (None, importance)
    )
    every = [
        torch.full((1, 64, 4), byte, dtype=torch.uint8).view(torch.float8_e4m3fn) for byte in range(1, 127)
    ]
    best = torch.stack(
        [block_errors(weight, packing.encode(weight, s, outer), s, outer, importance) for s in every]
    )
    assert (searched <= plain * 1.0001).all() and searched.sum() < 1.01 * best.amin(
        dim=0
    ).sum() < 0.8 * plain.sum()


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("columns", [16, 576, 4304])
def test_the_gpu_kernel(columns):
    packing_gpu = pytest.importorskip("nibbleflow.kernels.fp4.packing_gpu")
    weight, outer, importance = awkward_weights(columns)

    def fused(counts):
        inputs = (weight if DEVICE == "cuda" else weight.float(), outer, counts)
        return [out.cpu() for out in packing_gpu.pack(*(t if t is None else t.to(DEVICE) for t in inputs))]

    for found, expected in zip(fused(None), packing.pack(weight, outer, None), strict=True):
        assert torch.equal(found.view(torch.uint8), expected.view(torch.uint8))
    found, expected = (
        block_errors(weight, *packed, outer, importance)
        for packed in (fused(importance), packing.pack(weight, outer, importance))
    )
    assert found.isfinite().all()
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)  # two scales may tie


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(("kernel", "where"), [("gptq_panel", "cpu"), ("gptq_panel_gpu", DEVICE)])
def test_feedback_is_gptq_as_published(kernel, where):
    """One column at a time, with the inverse Hessian updated by elimination."""
    torch.manual_seed(0)
    weight = torch.randn(2, 40, 80)
    inputs = torch.randn(2, 300, 80) @ torch.randn(80, 80)
    hessian = inputs.mT @ inputs
    scales = torch.rand(2, 40, 5) * 0.3 + 0.3
    lower = gptq._cholesky(hessian, gptq.DAMPING).double()
    expected = weight.double()
    inverses = (lower @ lower.mT).inverse()
    for matrix, inverse, own_gram, units in zip(expected, inverses, hessian, scales, strict=True):
        for column in own_gram.diagonal().argsort(descending=True).tolist():
            unit = units[:, column // 16]
            error = matrix[:, column] - packing.nearest_value(matrix[:, column].float() / unit) * unit
            matrix -= error[:, None] * inverse[column] / inverse[column, column]
            inverse -= inverse[:, column, None] * inverse[column] / inverse[column, column]
    round_panel = pytest.importorskip(f"nibbleflow.kernels.fp4.{kernel}").round_panel
    found = gptq.round_with_error_propagation(
        weight.to(where), hessian.to(where), scales.to(where), round_panel
    )
    torch.testing.assert_close(found.cpu(), expected.float())
