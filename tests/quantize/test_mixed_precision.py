"""--fp8-share: which weights stay in FP8, how they are declared, and how both engines serve them."""

import json
from functools import cache

import pytest
import torch
from safetensors.torch import save_file
from scipy.stats import spearmanr

from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.kernels.fp4.fake_quantize import fake_quantize
from nibbleflow.quantize.calibration import load_calibration
from nibbleflow.quantize.report import read_report
from tests.checkpoint.pretrained.test_any_model import export_with_modelopt
from tests.engine.parallel.test_parallel import parallel_driver
from tests.engine.test_deterministic import assert_batch_invariant
from tests.models.test_families import assert_driver_matches, assert_matches_transformers
from tests.quantize.test_architectures import loaded_logprobs, unseen_tokens
from tests.quantize.test_streaming import quantize
from tests.support.architectures import ARCHITECTURES, dequantized_model, load_plain, write_architecture
from tests.support.driver import Driver, random_tokens
from tests.support.models import (
    all_tensors,
    copy_of,
    editing_json,
    editing_tensors,
    reference_logprobs,
    write_model,
)

TEXT = load_calibration(None, 2000)
SHORT = load_calibration(None, 300)
FORMATS = ["modelopt", "compressed-tensors"]


@pytest.fixture(scope="module")
def mixed(tiny, tmp_path_factory):
    """Exports that have dense GEMMs in both formats and, in an MoE, experts in both."""

    @cache
    def build(family, dialect="modelopt"):
        out = tmp_path_factory.mktemp("mixed") / "out"
        source = copy_of(tiny(family), out.with_name("source"))
        with editing_tensors(source) as tensors:
            for name, tensor in tensors.items():
                if name.startswith("model.layers.1.") and "down_proj" in name:
                    tensor *= 16
                elif "o_proj" in name:
                    tensor /= 4
        quantize(source, out, "search", SHORT, fp8_share=0.5, format=dialect)
        return out

    return build


def fp8_modules(folder):
    tensors = all_tensors(folder)
    return {
        name.removesuffix(".weight")
        for name, t in tensors.items()
        if t.dtype == torch.float8_e4m3fn and name.endswith(".weight")
    }


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_sensitivity_is_each_groups_own_kl(tmp_path, family, device):
    source = write_model(tmp_path / "source", family, num_hidden_layers=3, tie_word_embeddings=False)
    quantize(source, tmp_path / "out", "max", TEXT, device, weight_only=True, fp8_share=0.2)
    report = read_report(tmp_path / "out")
    model = load_plain(source, all_tensors(source))
    batch = torch.tensor([row[:160] for row in TEXT.tokenize(load_tokenizer(source), 512)[:4]])
    expected = model(batch).logits.log_softmax(2)
    measured = []
    for entry in report.sensitivity:
        fused = {"q_proj": ["k_proj", "v_proj"], "gate_proj": ["up_proj"]}.get(
            entry.group.rpartition(".")[2], []
        )
        modules = [entry.group, *(f"{entry.group.rpartition('.')[0]}.{name}" for name in fused)]
        weights = [weight for name in modules for weight in model.get_submodule(name).parameters()]
        originals = [weight.data for weight in weights]
        for weight in weights:
            matrices = weight.data.reshape(-1, *weight.shape[-2:])
            weight.data = torch.stack(list(map(fake_quantize, matrices))).view_as(weight)
        measured.append(
            float((expected.exp() * (expected - model(batch).logits.log_softmax(2))).sum(2).mean())
        )
        for weight, original in zip(weights, originals, strict=True):
            weight.data = original
    estimated = [entry.kl for entry in report.sensitivity]
    assert spearmanr(estimated, measured).statistic > 0.85
    assert 0.5 < sum(estimated) / sum(measured) < 1.5
    assert 0.12 < report.fp8_share <= 0.2 and report.sensitivity[0].fp8


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_every_architecture_is_measured_and_reads_back(tmp_path, model_type, device):
    source = write_architecture(tmp_path / "source", model_type)
    quantize(source, tmp_path / "out", "max", SHORT, device, fp8_share=0.4)
    report = read_report(tmp_path / "out")
    assert all(entry.kl > 0 for entry in report.sensitivity) and fp8_modules(tmp_path / "out")
    expected = reference_logprobs(dequantized_model(tmp_path / "out", source), unseen_tokens(source))
    assert (loaded_logprobs(tmp_path / "out") - expected).abs().max() < 1e-4


def test_a_larger_share_loses_less(tiny, tmp_path, device):
    source = tiny("qwen3_moe")
    expected = reference_logprobs(load_plain(source, all_tensors(source)), unseen_tokens(source))
    losses = []
    for share in (0, 0.3, 0.8):
        quantize(source, tmp_path / str(share), "gptq", TEXT, device, fp8_share=share)
        losses.append((expected.exp() * (expected - loaded_logprobs(tmp_path / str(share)))).sum())
    assert losses[2] < 0.8 * losses[1] < 0.64 * losses[0]


def test_the_export_is_laid_out_and_declared_as_modelopts_own(mixed, tiny, tmp_path, device):
    ours = mixed("qwen3_moe")
    layers = json.loads((ours / "hf_quant_config.json").read_text())["quantization"]["quantized_layers"]
    rules = [
        {"quantizer_name": f"*{name}.*{side}_quantizer*", "cfg": {"num_bits": (4, 3), "axis": None}}
        for name, layer in layers.items()
        for side in ("weight", "input")
        if layer["quant_algo"] == "FP8"
    ]
    theirs = export_with_modelopt(tiny("qwen3_moe"), tmp_path / "modelopt", rules)
    assert {layers[f"model.layers.{layer}.mlp.experts"]["quant_algo"] for layer in (0, 1)} == {"NVFP4", "FP8"}
    for folder in (ours, theirs):
        assert (
            json.loads((folder / "config.json").read_text())["quantization_config"]["quantized_layers"]
            == layers
        )
    headers = [
        {name: (t.dtype, t.shape) for name, t in all_tensors(folder).items()} for folder in (ours, theirs)
    ]
    assert headers[0] == headers[1]
    assert_matches_transformers(theirs, device, engine="builtin")


def test_compressed_tensors_finds_each_modules_scheme(mixed):
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils.match import is_match

    folder = mixed("qwen3_moe", "compressed-tensors")
    config = QuantizationConfig.model_validate(
        json.loads((folder / "config.json").read_text())["quantization_config"]
    )
    modules = {
        name.removesuffix(".weight_scale") for name in all_tensors(folder) if name.endswith(".weight_scale")
    }
    in_fp8 = fp8_modules(folder)
    for module in modules:
        (scheme,) = [
            s for s in config.config_groups.values() if is_match(module, torch.nn.Linear(1, 1), s.targets)
        ]
        assert scheme.weights.num_bits == scheme.input_activations.num_bits == (8 if module in in_fp8 else 4)
    assert config.format == "mixed-precision" and in_fp8 < modules


@pytest.mark.parametrize("engine", ["builtin", "reference"])
@pytest.mark.parametrize(
    ("family", "dialect"), [("qwen2", "modelopt"), *(("qwen3_moe", name) for name in FORMATS)]
)
def test_both_engines_serve_and_reload_it(mixed, family, dialect, engine, device, tmp_path):
    folder = mixed(family, dialect)
    with editing_tensors(copy_of(folder, tmp_path / "other")) as tensors:
        for module in fp8_modules(folder):
            tensors[f"{module}.weight_scale"] *= 1.5
    driver = Driver(tmp_path / "other", device, engine=engine)
    assert driver.reload(folder).success
    assert driver.checksum() == Driver(folder, device, engine=engine).checksum()
    assert_driver_matches(driver, folder, device)


def test_the_engines_emulate_8_and_4_bit_activations_alike(mixed):
    def logprobs(folder, **options):
        driver = Driver(folder, **options)
        return torch.tensor(
            driver.result(driver.submit(random_tokens(99), 1, logprobs=True, logprob_start=0)).prompt_logprobs
        )

    folder = mixed("qwen3_moe")
    builtin, reference = (
        logprobs(folder, engine=engine, emulate_w4a4=True) for engine in ("builtin", "reference")
    )
    assert (builtin - reference).abs().median() < 0.01 * (builtin - logprobs(folder)).abs().median()


def test_a_partial_update_and_another_choice_of_modules(mixed, tiny, tmp_path, placement):
    folder = mixed("qwen3_moe")
    (module,) = [name for name in fp8_modules(folder) if name.endswith("experts.2.up_proj")]
    with editing_tensors(copy_of(folder, tmp_path / "whole")) as tensors:
        tensors[f"{module}.weight"] = (
            tensors[f"{module}.weight"].view(torch.uint8).flip(0).view(torch.float8_e4m3fn)
        )
        tensors[f"{module}.weight_scale"] *= 2
    (tmp_path / "part").mkdir()
    save_file(
        {name: tensors[name] for name in tensors if name.startswith(module)}, tmp_path / "part/a.safetensors"
    )
    driver = Driver(folder, **placement)
    assert driver.reload(tmp_path / "part", partial=True).success
    assert driver.checksum() == Driver(tmp_path / "whole", **placement).checksum()

    quantize(tiny("qwen3_moe"), tmp_path / "less", "max", SHORT, fp8_share=0.1)
    assert "restart needed: other modules are in FP8" in driver.reload(tmp_path / "less").message
    assert "its format is W4A16_NVFP4, not MIXED" in driver.reload(tiny("qwen3_moe", nvfp4=True)).message


def test_a_scale_for_each_row_as_llm_compressor_writes_it(mixed, tmp_path, device):
    folder = copy_of(mixed("qwen3_moe", "compressed-tensors"), tmp_path / "rows")
    with editing_tensors(folder) as tensors:
        for module in fp8_modules(folder):
            factors = torch.linspace(0.5, 1.5, len(tensors[f"{module}.weight"]))[:, None]
            tensors[f"{module}.weight_scale"] = (tensors[f"{module}.weight_scale"] * factors).bfloat16()
            del tensors[f"{module}.input_scale"]
    with editing_json(folder / "config.json") as config:
        scheme = config["quantization_config"]["config_groups"]["group_1"]
        scheme["weights"]["strategy"] = "channel"
        scheme["input_activations"] |= {"strategy": "token", "dynamic": True}
    with parallel_driver(folder, 2, device, engine="builtin") as driver:
        assert_driver_matches(driver, folder, device)


@pytest.mark.gpu
def test_a_gpu_holds_fp8_weights_in_8_bits_and_repeats_its_output(mixed):
    driver = Driver(mixed("qwen3_moe"), "cuda", deterministic=True)
    slots = driver.engine.backend.arena.live.tensors
    assert {slots[f"{layer}.gate_up.codes"].dtype for layer in (0, 1)} == {torch.float8_e4m3fn, torch.int32}
    assert driver.engine.info["execution"]["weights"] == "NVFP4 and FP8"
    assert_batch_invariant(driver, 12)
