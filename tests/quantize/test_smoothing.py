"""Smoothing keeps a model's function, by transformers, and lowers what 4-bit activations cost."""

import pytest
import torch

from nibbleflow.checkpoint.pretrained.folder import open_pretrained
from nibbleflow.checkpoint.pretrained.loading import load_model
from nibbleflow.engine.reference.w4a4 import InputRounding
from nibbleflow.quantize.calibration import Calibration, load_calibration
from nibbleflow.quantize.layer_quantizer import LayerQuantizer
from nibbleflow.quantize.report import read_report
from tests.quantize.test_streaming import quantize
from tests.support.architectures import ARCHITECTURES, dequantized_model, load_plain, write_architecture
from tests.support.driver import random_tokens
from tests.support.models import all_tensors, editing_tensors, reference_logprobs, write_model

# The text of one token makes a batch in which attention ignores queries and keys.
TEXT = Calibration("uneven", ["a", *load_calibration(None).texts], 400)
TOKENS = random_tokens(60)
# The ends of the names of the GEMMs that no fold can reach. All others must be smoothed.
UNREACHABLE = {
    "olmo2": ("v_proj", "up_proj"),  # its norms come after the blocks
    "gpt2": ("mlp.c_proj",),  # GELU is not linear
    "olmo": ("v_proj", "o_proj", "up_proj"),  # its norms have no weights, and it clips the values
    **dict.fromkeys(["llama", "mixtral", "phi3", "smollm3", "glm4_moe", "gemma3", "qwen3_vl_moe"], ()),
}


def with_outliers(folder):
    """Make a few channels of each norm and each up projection large, as trained models have them."""
    with editing_tensors(folder) as tensors:
        for name, tensor in tensors.items():
            if (
                name.endswith(("input_layernorm.weight", "post_attention_layernorm.weight"))
                and "model.layers" in name
            ):
                tensor[::16] *= 8
            elif name.endswith(
                ("q_proj.weight", "k_proj.weight", "v_proj.weight", "gate_proj.weight", "up_proj.weight")
            ):
                tensor[:, ::16] /= 8
    return folder


@pytest.mark.parametrize("model_type", [*ARCHITECTURES, "gpt2", "olmo"])
def test_the_smoothed_model_is_the_same_function(tmp_path, model_type, device, monkeypatch):
    unrounded = {}
    original = LayerQuantizer.quantize

    def record(self, target, weights, statistics, token_counts, first_expert=0, *others):
        if target.stack_name:
            stack = unrounded.get(target.stack_name, weights.mT[:0].cpu())
            unrounded[target.stack_name] = torch.cat([stack, weights.mT.cpu()])
        for part, rows in () if target.stack_name else target.layout.part_rows():
            for expert, weight in enumerate(weights.cpu(), first_expert):
                unrounded[f"{part.format(expert)}.weight"] = (
                    weight[rows].T if target.layout.transposed else weight[rows]
                )
        return original(self, target, weights, statistics, token_counts, first_expert, *others)

    monkeypatch.setattr(LayerQuantizer, "quantize", record)
    if model_type == "gpt2":
        source = write_model(tmp_path / "source", "gpt2", dtype=torch.float32)
    else:
        changes = {"clip_qkv": 2.0} if model_type == "olmo" else {}
        source = write_architecture(tmp_path / "source", model_type, dtype=torch.float32, **changes)
    notes = quantize(source, tmp_path / "out", "search", TEXT, device).provenance.notes
    plain = all_tensors(source)
    expected = reference_logprobs(load_plain(source, plain), TOKENS)
    found = reference_logprobs(dequantized_model(tmp_path / "out", source, unrounded), TOKENS)
    assert (found - expected).abs().max() < 1e-3
    assert any(
        not torch.allclose(plain[name], weight, rtol=0.01)
        for name, weight in unrounded.items()
        if name in plain
    )

    skipped = read_report(tmp_path / "out").not_smoothed
    assert bool(skipped) == any("could not be smoothed" in note for note in notes)
    if model_type in UNREACHABLE:
        assert len(skipped) == 2 * len(UNREACHABLE[model_type]), skipped
        assert all(label.endswith(UNREACHABLE[model_type]) for label in skipped)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_it_lowers_the_cost_of_4_bit_activations(tmp_path, family):
    source = with_outliers(write_model(tmp_path / "source", family))
    expected = reference_logprobs(load_plain(source, all_tensors(source)), TOKENS)
    kl = {}
    for smoothing in (False, True):
        quantize(source, tmp_path / str(smoothing), "search", TEXT, smoothing=smoothing)
        checkpoint = open_pretrained(tmp_path / str(smoothing))
        model = load_model(checkpoint, torch.device("cpu"), torch.float32)
        with InputRounding(model, checkpoint):
            kl[smoothing] = (expected.exp() * (expected - reference_logprobs(model, TOKENS))).sum()
    assert kl[True] < 0.75 * kl[False]


def test_what_is_excluded_is_not_changed(tiny, tmp_path):
    quantize(tiny("qwen3_moe"), tmp_path / "out", "search", TEXT, exclude=("*.v_proj", "*.0.mlp.experts"))
    before = all_tensors(tiny("qwen3_moe"))
    after = all_tensors(tmp_path / "out")
    changed = {
        name
        for name in before
        if after[name].dtype == before[name].dtype and not torch.equal(after[name], before[name])
    }
    assert changed == {"model.layers.1.post_attention_layernorm.weight", "model.layers.1.mlp.gate.weight"}
