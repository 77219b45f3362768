"""The engine emulates 4-bit activations as ModelOpt rounds them."""

import re

import pytest
import torch
from modelopt.torch.quantization.qtensor import NVFP4QTensor

from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.errors import UnsupportedError
from nibbleflow.kernels.fp4 import input_rounding, input_rounding_gpu
from nibbleflow.quantize.calibration import load_calibration
from nibbleflow.quantize.options import Recipe
from nibbleflow.quantize.run import quantize
from tests.support.driver import Driver, random_tokens
from tests.support.formats import decode_nvfp4
from tests.support.models import all_tensors, reference_logprobs, reference_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def round_with_modelopt(inputs, scale):
    packed, block_scales, _ = NVFP4QTensor.quantize(inputs, 16, weights_scaling_factor_2=scale)
    return decode_nvfp4(packed._quantized_data, block_scales, scale)


def calibrated(source, out, recipe="max"):
    quantize(Snapshot("m", source), out, Recipe(recipe, smoothing=False), load_calibration(None, 600), "cpu")
    return out


@pytest.mark.parametrize("kernel", [input_rounding, input_rounding_gpu], ids=["torch", "gpu-kernel"])
def test_rounding_is_modelopts(kernel):
    torch.manual_seed(0)
    inputs = torch.randn(37, 80) * torch.logspace(-2, 0.5, 37)[:, None]
    inputs[3] = 0
    scale = inputs.abs().max() / 2688 / 2  # as if calibration had seen only half the range
    actual = kernel.round_inputs(inputs.to(DEVICE), scale.to(DEVICE)).cpu()
    assert (
        torch.allclose(actual, round_with_modelopt(inputs, scale), rtol=1e-6)
        and actual.abs().max() <= 2688.01 * scale
    )
    inputs[0, 0] = torch.nan
    assert kernel.round_inputs(inputs.to(DEVICE), scale.to(DEVICE))[0, 0].isnan()


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "phi3", "deepseek_v3", "qwen3_next", "gemma4_text"])
def test_the_engine_is_transformers_with_modelopts_rounding(tiny, tmp_path, family, device, monkeypatch):
    folder = calibrated(tiny(family), tmp_path / "out")
    tokens = random_tokens(200)
    model = reference_model(folder)
    stored = all_tensors(folder)
    model.set_experts_implementation("eager")

    def token_logprobs():
        return reference_logprobs(model, tokens)[:-1].gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]

    scales = {}
    for name, weight in model.named_parameters():
        module = re.sub(r"\.experts\.(gate_)?", ".experts.0.", name.removesuffix(".weight"))
        if f"{module}.input_scale" in stored:
            scales[weight.untyped_storage().data_ptr()] = stored[f"{module}.input_scale"]

    def linear(inputs, weight, bias=None):
        scale = scales.get(weight.untyped_storage().data_ptr())
        return (inputs if scale is None else round_with_modelopt(inputs, scale)) @ weight.T

    plain = token_logprobs()
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "linear", linear)
        rounded = token_logprobs()
    driver = Driver(folder, device, emulate_w4a4=True)
    actual = torch.tensor(
        driver.result(driver.submit(tokens, 1, logprobs=True, logprob_start=0)).prompt_logprobs
    )
    engine_shift = actual - plain
    reference_shift = rounded - plain
    if device == "cpu":
        assert (engine_shift - reference_shift).abs().median() < 0.01 * reference_shift.abs().median()
    else:  # bf16 tips values across the edge between two codes, and each such tip changes later ones
        assert (
            0.75 < engine_shift.std() / reference_shift.std() < 1.33
            and torch.stack([engine_shift, reference_shift]).corrcoef()[0, 1] > 0.25
        )


def test_our_recipes_leave_room_for_larger_activations(tiny, tmp_path):
    first = "model.layers.0.self_attn.q_proj.input_scale"
    max_scale, gptq_scale = (all_tensors(calibrated(tiny(), tmp_path / r, r))[first] for r in ("max", "gptq"))
    assert gptq_scale == 4 * max_scale


def test_a_reload_brings_its_activation_scales(tiny, tmp_path, device):
    a, b = (calibrated(tiny("qwen3_moe", seed), tmp_path / str(seed)) for seed in (0, 1))
    driver = Driver(a, device, emulate_w4a4=True)
    assert driver.reload(b).success and driver.signature() == Driver(b, device, emulate_w4a4=True).signature()
    assert "W4A16" in driver.reload(tiny("qwen3_moe", nvfp4=True)).message
    with pytest.raises(UnsupportedError, match="needs NVFP4 with activation scales"):
        Driver(tiny(), device, emulate_w4a4=True)
