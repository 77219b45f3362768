"""`fake_quantize` against the offline quantizer's files, read by an independent decoder."""

import pytest
import torch

from nibbleflow import NibbleflowError, fake_quantize
from tests.support.formats import pop_quantized
from tests.support.models import all_tensors, quantized_offline, write_model

ATTENTION = "model.layers.0.self_attn"
EXPERTS = "model.layers.1.mlp.experts"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_values_are_those_of_the_recipe_max_bit_for_bit(tmp_path, dtype, device):
    source = write_model(tmp_path / "source", "qwen3_moe", dtype=dtype)
    weights = {name.removesuffix(".weight"): t.to(device) for name, t in all_tensors(source).items()}
    stored = dict(pop_quantized(all_tensors(quantized_offline(source, tmp_path / "out"))))

    def is_stored_as(values, expected):
        # The independent decoder multiplies in another order, which float32 shows in its last bit.
        return torch.allclose(values.cpu(), expected.to(dtype), rtol=2e-7, atol=0)

    qkv = [f"{ATTENTION}.{name}_proj" for name in "qkv"]
    assert all(map(is_stored_as, fake_quantize(*(weights[name] for name in qkv)), map(stored.get, qkv)))
    assert not all(is_stored_as(fake_quantize(weights[name]), stored[name]) for name in qkv)

    def stacked(tensors):
        pairs = [[tensors[f"{EXPERTS}.{e}.{part}_proj"] for part in ("gate", "up")] for e in range(4)]
        return torch.stack([torch.cat(pair) for pair in pairs])

    assert is_stored_as(fake_quantize(stacked(weights)), stacked(stored))


def test_the_gradient_passes_straight_through():
    gate, up = (torch.randn(8, 32, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    upstream = torch.randn(8, 32, dtype=torch.bfloat16)
    rounded, _ = fake_quantize(gate, up)
    rounded.backward(upstream)
    assert torch.equal(gate.grad, upstream) and up.grad is None
    assert rounded.dtype == torch.bfloat16 and not torch.equal(rounded, gate)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_diverged_matrix_comes_back_as_nan(value, device):
    experts = torch.randn(2, 8, 32, device=device)
    experts[1, 3, 4] = value
    sound, diverged = fake_quantize(experts)
    assert sound.isfinite().all() and diverged.isnan().all()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([torch.zeros(16)], "a matrix or a stack"),
        ([torch.zeros(4, 24)], "not a multiple of 16"),
        ([torch.zeros(4, 16), torch.zeros(4, 32)], "differ only in their numbers of rows"),
        ([torch.zeros(4, 16, dtype=torch.int8)], "not torch.int8"),
        ([[torch.zeros(4, 16)]], "separate arguments"),
    ],
)
def test_what_the_engine_would_not_round_is_refused(arguments, cause):
    with pytest.raises(NibbleflowError, match=cause):
        fake_quantize(*arguments)
