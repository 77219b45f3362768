"""Accepting, verifying and reading models that only transformers defines, and other tools' mixed exports."""

import copy
import json

import pytest
import torch

from nibbleflow.checkpoint.any_model import summarize_model
from nibbleflow.checkpoint.pretrained.folder import open_pretrained
from nibbleflow.checkpoint.pretrained.loading import load_model
from nibbleflow.checkpoint.verify import verify
from nibbleflow.errors import CheckpointError, UnsupportedError
from tests.models.test_families import assert_driver_matches
from tests.quantize.test_streaming import quantize
from tests.support.architectures import load_plain, write_architecture
from tests.support.driver import Driver
from tests.support.formats import decode_nvfp4
from tests.support.models import (
    FAMILIES,
    all_tensors,
    as_awq,
    copy_of,
    editing_json,
    editing_tensors,
    reference_logprobs,
    reference_model,
    write_tokenizer,
)
from tests.support.sources import as_fp8

TOKENS = list(range(3, 200, 5))
EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"


def loaded_logprobs(folder, tokens=TOKENS):
    return reference_logprobs(load_model(open_pretrained(folder), torch.device("cpu"), torch.float32), tokens)


def test_published_configurations_are_accepted_unless_they_need_remote_code(shared):
    folders = [folder for folder in (shared / "configs").iterdir() if folder.is_dir()]
    refused = {}
    for folder in folders:
        try:
            summarize_model(folder)
        except UnsupportedError as error:
            refused[folder.name] = str(error)
    assert len(folders) == 38 and refused.keys() == {"moonshotai--Kimi-K3"}
    assert all("never runs remote code" in cause for cause in refused.values())
    mixed = summarize_model(shared / "configs/nvidia--Qwen3.6-35B-A3B-NVFP4").quantization
    modules = ["linear_attn.out_proj", "mlp.experts.17.up_proj", "linear_attn.in_proj_a"]
    assert [mixed.kind_of(f"model.language_model.layers.0.{module}") for module in modules] == [
        "FP8",
        "NVFP4",
        None,
    ]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (
            {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]},
            "not a causal language model",
        ),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "not a causal language model"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "code.Config"}}, "never runs remote code"),
        ({"model_type": "olmo2", "quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
    ],
)
def test_what_cannot_be_read_is_refused_from_its_configuration(tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "code.py").write_text("raise SystemExit('remote code ran')")
    with pytest.raises(UnsupportedError, match=cause):
        summarize_model(tmp_path)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    root = tmp_path_factory.mktemp("deepseek")
    plain = write_architecture(root / "plain", "deepseek_v3", attention_bias=True)  # so it is not built in
    assert summarize_model(plain).builtin_obstacle
    as_fp8(plain, root / "fp8")
    quantize(root / "fp8", root / "nvfp4", "max")
    return root


def set_bits(name, bits):
    return lambda tensors: tensors[name].view(torch.uint8).view(-1)[:1].fill_(bits)


@pytest.mark.parametrize(
    ("form", "damage", "fault"),
    [
        ("plain", lambda tensors: tensors.pop(EXPERT), f"{EXPERT}: missing"),
        (
            "plain",
            lambda tensors: tensors.update({EXPERT.replace(".2.", ".4."): tensors.pop(EXPERT)}),
            "only 4 experts",
        ),
        (
            "plain",
            lambda tensors: tensors.update({EXPERT: tensors[EXPERT][:32].clone()}),
            r"shape \[32, 128\]",
        ),
        (
            "plain",
            lambda tensors: tensors.pop("model.layers.1.mlp.gate.e_score_correction_bias"),
            "bias: missing",
        ),
        (
            "plain",
            lambda tensors: tensors.update({"model.layers.0.mlp.up_proj.bias": torch.ones(128)}),
            "not a tensor",
        ),
        ("plain", lambda tensors: tensors["model.norm.weight"].fill_(torch.nan), "norm.weight: holds NaN"),
        ("fp8", lambda tensors: tensors.pop(f"{EXPERT}_scale_inv"), "weight_scale_inv: missing"),
        ("fp8", lambda tensors: tensors.update({f"{EXPERT}_scale_inv": torch.ones(3, 3)}), "does not tile"),
        ("fp8", set_bits(EXPERT, 0xFF), f"{EXPERT}: holds NaN"),
        ("nvfp4", lambda tensors: tensors.pop(f"{EXPERT}_scale_2"), "weight_scale_2: missing"),
        ("nvfp4", lambda tensors: tensors.pop(EXPERT.replace("weight", "input_scale")), "has no input scale"),
        ("nvfp4", set_bits(f"{EXPERT}_scale", 0x80), "NaN or negative"),
    ],
)
def test_verify_names_the_fault_in_any_family(deepseek, tmp_path, form, damage, fault):
    verify(deepseek / form)
    with editing_tensors(folder := copy_of(deepseek / form, tmp_path / "damaged")) as tensors:
        damage(tensors)
    with pytest.raises(CheckpointError, match=fault):
        verify(folder)


def test_the_declaration_must_agree_with_the_tensors(deepseek, tmp_path):
    folder = copy_of(deepseek / "nvfp4", tmp_path / "model")
    (folder / "hf_quant_config.json").unlink()
    with editing_json(folder / "config.json") as config:
        config["quantization_config"]["ignore"] = ["*o_proj"]
    with pytest.raises(CheckpointError) as error:
        verify(folder)
    assert {(fault.subject.split(".")[-2], fault.problem) for fault in error.value.faults} == {
        ("o_proj", "stored as NVFP4, but the configuration declares 16 bits for it"),
        ("kv_b_proj", "stored unquantized, but the configuration declares NVFP4 for it"),
    }


@pytest.mark.parametrize("family", FAMILIES)
def test_the_built_in_families_read_alike(tiny, family):
    folder = tiny(family, nvfp4=True)
    assert (loaded_logprobs(folder) - reference_logprobs(reference_model(folder), TOKENS)).abs().max() < 1e-4


def test_awq_and_compressed_tensors_are_read(tiny, tmp_path):
    quantize(tiny("qwen3_moe"), tmp_path / "compressed", "max", format="compressed-tensors")
    for folder in (as_awq(tiny("qwen3_moe"), tmp_path / "awq"), tmp_path / "compressed"):
        assert (
            loaded_logprobs(folder) - reference_logprobs(reference_model(folder), TOKENS)
        ).abs().max() < 1e-4


def export_with_modelopt(source, out, rules):
    import modelopt.torch.quantization as mtq
    import transformers
    from modelopt.torch.export import export_hf_checkpoint

    config = copy.deepcopy(mtq.NVFP4_DEFAULT_CFG)
    config["quant_cfg"] += rules
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    with torch.no_grad():
        mtq.quantize(model, config, lambda model: model(torch.tensor([TOKENS])))
        export_hf_checkpoint(model, export_dir=out)
    write_tokenizer(out)
    return out


@pytest.mark.parametrize("with_fp8", [False, True], ids=["4-bit head", "mixed precision"])
def test_modelopts_mixed_precision_and_4_bit_head(tiny, tmp_path, with_fp8):
    nvfp4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
    rules = [{"quantizer_name": f"lm_head.{side}_quantizer", "cfg": nvfp4} for side in ("weight", "input")]
    if with_fp8:
        fp8 = {"num_bits": (4, 3), "axis": None}
        rules += [
            {"quantizer_name": f"*self_attn.*_proj.{side}_quantizer", "cfg": fp8}
            for side in ("weight", "input")
        ]
    source = tiny("qwen3_moe")
    export = export_with_modelopt(source, tmp_path / "export", rules)
    summary = verify(export).summary
    assert summary.format == ("MIXED_PRECISION" if with_fp8 else "NVFP4")

    stored = all_tensors(export)
    plain = {}
    for name in all_tensors(source):
        plain[name] = stored[name]
        if stored[name].dtype == torch.uint8:
            plain[name] = decode_nvfp4(stored[name], stored[f"{name}_scale"], stored[f"{name}_scale_2"])
        elif stored[name].dtype == torch.float8_e4m3fn:
            plain[name] = stored[name].float() * stored[f"{name}_scale"]
    assert stored["lm_head.weight"].dtype == torch.uint8
    assert (stored["model.layers.0.self_attn.q_proj.weight"].dtype == torch.float8_e4m3fn) == with_fp8
    model = load_plain(source, plain)
    assert (loaded_logprobs(export) - reference_logprobs(model, TOKENS)).abs().max() < 1e-4
    assert_driver_matches(Driver(export, engine="builtin"), export, "cpu", model)
    by_engine = [
        Driver(export, engine=engine, emulate_w4a4=True).generate([TOKENS[:1]], 1, logprobs=True)[0].logprobs
        for engine in ("builtin", "reference")
    ]
    assert by_engine[0] == pytest.approx(by_engine[1], abs=1e-4)
