"""Repacked weights against Humming's own, and against a reader that follows nvfp4.cuh."""

import pytest
import torch

pytest.importorskip("triton")

from nibbleflow.kernels.gemm.nvfp4_layout import Nvfp4Shape
from nibbleflow.kernels.gemm.repack_gpu import repack
from nibbleflow.kernels.portability import uses_portable_kernels
from tests.support.formats import decode_nvfp4
from tests.support.kernels import DEVICE

pytestmark = pytest.mark.usefixtures("seeded")
CODE_BITS = 0x81C081C0


def random_weights(shape):
    """Every scale occurs, with 0 and the subnormal ones."""
    size = (shape.experts or 1, shape.rows)
    codes = torch.randint(256, (*size, shape.columns // 2), dtype=torch.uint8, device=DEVICE)
    return codes, torch.randint(127, (*size, shape.columns // 16), dtype=torch.uint8, device=DEVICE)


def as_pairs(words):
    return words.int().view(torch.bfloat16).double().unflatten(-1, (-1, 2))


def read_experts(shape, codes, scales):
    words = codes.long() & 0xFFFFFFFF
    operands = [words, words << 3, words << 6, (words >> 7 & 0x00D800D8) * 0x0821]
    values = torch.stack([as_pairs(operand & CODE_BITS) for operand in operands])
    # The indices are: half of K, half of the rows, expert, step, tile, row, lane of a row, part and code.
    values = values.view(2, 2, *codes.shape[:2], -1, 8, 4, 4, 2).permute(2, 4, 7, 1, 5, 3, 0, 6, 8)
    values = values.flatten(1, 4).flatten(2)[:, : shape.rows, : shape.columns]
    words = scales.view(torch.int32).long() & 0xFFFFFFFF
    pairs = torch.stack([words, words >> 8 | words << 24], dim=-1).flatten(2) & 0x0FF00FF0 | 0x70007000
    factors = as_pairs(pairs).view(*scales.shape[:2], -1, 8, 8).permute(0, 2, 4, 3, 1).flatten(1, 3)
    return values * factors.repeat_interleave(16, dim=2)[:, : shape.rows, : shape.columns] * 2**7


@pytest.mark.parametrize("shape", [Nvfp4Shape(3, 136, 272), Nvfp4Shape(1, 320, 48)])
def test_experts_keep_their_values(shape):
    codes, scales = random_weights(shape)
    expected = decode_nvfp4(codes, scales.view(torch.float8_e4m3fn), torch.ones(1, device=DEVICE))
    assert torch.equal(read_experts(shape, *repack(shape, codes, scales)), expected.double())


@pytest.mark.parametrize("shape", [Nvfp4Shape(2, 136, 48), Nvfp4Shape(0, 72, 272)])
def test_a_mask_moves_as_the_weights_do(shape):
    """A partial reload repacks a mask beside the weights, and so relies on this."""

    def merge(masks, new, old):
        return [mask & a | ~mask & b for mask, a, b in zip(masks, new, old, strict=True)]

    new, old = random_weights(shape), random_weights(shape)
    is_new = torch.randint(2, (*new[0].shape[:2], 1), dtype=torch.uint8, device=DEVICE)
    masks = [(is_new * 255).expand_as(tensor).contiguous() for tensor in new]
    actual = merge(*(repack(shape, *tensors) for tensors in (masks, new, old)))
    assert all(map(torch.equal, actual, repack(shape, *merge(masks, new, old))))


@pytest.mark.gpu
@pytest.mark.skipif(uses_portable_kernels(), reason="Humming has other layouts for other cards")
@pytest.mark.parametrize("shape", [Nvfp4Shape(0, 960, 576), Nvfp4Shape(0, 9000, 2320)])
def test_a_dense_matrix_gets_hummings_layout(shape):
    from nibbleflow.kernels.gemm import humming_gpu

    codes, scales = random_weights(shape)
    expected_codes, expected_scales = humming_gpu.repack(shape, codes, scales.view(torch.float8_e4m3fn))
    actual_codes, actual_scales = repack(shape, codes, scales)
    assert torch.equal(actual_codes, expected_codes)
    assert torch.equal(actual_scales, expected_scales.view(torch.uint8))
