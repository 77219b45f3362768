"""ModelOpt's output, made self-contained and checked."""

import json

import pytest
import torch

from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.checkpoint.verify import verify
from nibbleflow.errors import CheckpointError, NibbleflowError, UsageError
from nibbleflow.quantize import run
from nibbleflow.quantize.calibration import Calibration, load_calibration
from nibbleflow.quantize.options import Recipe
from tests.models.test_families import assert_matches_transformers
from tests.support.formats import decode_nvfp4
from tests.support.models import (
    CHAT_TEMPLATE,
    FAMILIES,
    all_tensors,
    copy_of,
    editing_tensors,
    write_model,
)
from tests.support.services import cli

MODELOPT = "modelopt:NVFP4_DEFAULT_CFG"
TEXT = Calibration("test", ["A short text to measure activations on.", "And 1 + 1 = 2."])


def quantize(source, out, recipe=MODELOPT, calibration=TEXT, device="cpu"):
    return run.quantize(Snapshot(str(source), source), out, Recipe(recipe), calibration, device)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_the_output_is_near_its_source_and_served_exactly(tiny, tmp_path, family, device):
    quantize(tiny(family), tmp_path / "out", device=device)
    source = all_tensors(tiny(family))
    stored = all_tensors(tmp_path / "out")
    for name, original in source.items():
        if "_proj.weight" not in name:
            assert stored[name].dtype == original.dtype and torch.equal(stored[name], original)
            continue
        dequantized = decode_nvfp4(stored[name], stored[f"{name}_scale"], stored[f"{name}_scale_2"])
        assert (dequantized - original).norm() < 0.11 * original.float().norm()
        assert stored[name.replace(".weight", ".input_scale")] > 0
    assert_matches_transformers(tmp_path / "out", device)


def test_from_the_hub_the_output_is_self_contained_and_repeatable(hub, tiny, tmp_path):
    commit = hub.publish("owner/tiny", tiny())
    out = tmp_path / "deep" / "out"
    result = cli("quantize", "owner/tiny", out, "--recipe", MODELOPT, "--device", "cpu", "--json")
    provenance = json.loads((out / "nibbleflow.json").read_text())["provenance"]
    assert [provenance[key] for key in ("source", "source_commit", "recipe")] == [
        "owner/tiny",
        commit,
        MODELOPT,
    ]
    assert (out / "chat_template.jinja").read_text() == CHAT_TEMPLATE
    assert (out / "tokenizer.json").read_bytes() == (tiny() / "tokenizer.json").read_bytes()
    assert len({path.lstat().st_mode for path in out.iterdir()}) == 1
    again = quantize(tiny(), tmp_path / "again", calibration=load_calibration(None))
    assert again.weight_version == result["weight_version"]


def test_weight_only(tiny, tmp_path):
    quantize(tiny(), tmp_path, "modelopt:W4A16_NVFP4_CFG")
    assert verify(tmp_path).description.format == "W4A16_NVFP4"


def test_modelopts_recipe_files(tiny, tmp_path):
    quantize(tiny(), tmp_path / "mlp", "modelopt:nvfp4_mlp_only-kv_fp8_cast")
    assert {module.split(".")[3] for module in verify(tmp_path / "mlp").description.packed_modules} == {"mlp"}
    (note,) = quantize(tiny(), tmp_path / "wide", "modelopt:nvfp4_mlp_weight_only").provenance.notes
    assert "cannot serve the format W4A16_NVFP4 in blocks of 32" in note


@pytest.mark.slow
def test_an_architecture_that_only_transformers_knows(hub, tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "olmo2", {"pad_token_id": None})
    source = write_model(tmp_path / "source", "olmo2", intermediate_size=100)
    out = tmp_path / "out"
    hub.publish("owner/olmo", source)
    result = cli("quantize", "owner/olmo", out, "--recipe", MODELOPT, "--device", "cpu", "--json")
    assert "its width 100" in result["notes"][0] and verify(out).summary.name == "Olmo2ForCausalLM"
    stored = all_tensors(out)
    original = all_tensors(source)
    name = "model.layers.1.mlp.up_proj.weight"
    dequantized = decode_nvfp4(stored[name], stored[f"{name}_scale"], stored[f"{name}_scale_2"])
    assert (dequantized - original[name]).norm() < 0.11 * original[name].float().norm()
    assert stored[name.replace("up", "down")].dtype == torch.bfloat16
    with pytest.raises(NibbleflowError, match="already quantized"):
        quantize(out, tmp_path / "twice")
    with editing_tensors(source) as tensors:
        del tensors[name]
    with pytest.raises(CheckpointError, match=f"{name}: missing"):
        quantize(source, tmp_path / "lacking")


def test_zero_tensors_and_unreached_experts_get_sound_scales(tiny, tmp_path):
    with editing_tensors(source := copy_of(tiny("qwen3_moe"), tmp_path / "source")) as tensors:
        for name in ("self_attn.v_proj", "self_attn.o_proj", "mlp.experts.1.down_proj"):
            tensors[f"model.layers.0.{name}.weight"].zero_()
    quantize(source, tmp_path / "out", calibration=Calibration("one token", ["a"]))
    assert_matches_transformers(tmp_path / "out", "cpu")


@pytest.mark.parametrize(
    ("family", "width"), [("llama", "intermediate_size"), ("qwen3_moe", "moe_intermediate_size")]
)
def test_a_width_of_100_stays_unquantized_with_the_reason(tmp_path, family, width):
    manifest = quantize(write_model(tmp_path / "source", family, **{width: 100}), tmp_path / "out")
    assert "down_proj stays in 16 bits: its width 100" in manifest.provenance.notes[0]
    assert not any("down_proj" in module for module in verify(tmp_path / "out").description.packed_modules)
    assert_matches_transformers(tmp_path / "out", "cpu")


def test_what_modelopt_would_call_success_is_refused(tiny, tmp_path, monkeypatch):
    with editing_tensors(source := copy_of(tiny(), tmp_path / "source")) as tensors:
        del tensors["model.layers.1.mlp.up_proj.weight"]
    with pytest.raises(CheckpointError, match=r"up_proj.weight: missing"):
        quantize(source, tmp_path / "out")
    monkeypatch.setattr(Calibration, "tokenize", lambda *_: [])
    with pytest.raises(CheckpointError, match="input_scale: missing"):
        quantize(tiny(), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_refusals_before_the_work(tiny, tmp_path):
    with pytest.raises(NibbleflowError, match="already quantized"):
        quantize(tiny(nvfp4=True), tmp_path / "out")
    for recipe, cause in (
        ("best", "Unknown recipe"),
        ("modelopt:NVFP4_X", "has no"),
        ("modelopt:NVFP4_AWQ_LITE_CFG", "CUDA"),
    ):
        with pytest.raises(UsageError, match=cause):
            quantize(tiny(), tmp_path / "out", recipe)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="already exists"):
        quantize(tiny(), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_calibration_files(tmp_path):
    rows = [
        {"Text": "one"},
        {"messages": [{"role": "user", "content": "two"}]},
        {"question": "q", "answer": 3},
    ]
    (tmp_path / "c.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert load_calibration(tmp_path / "c.jsonl").plain_texts() == [
        "one",
        "user: two",
        "Question: q\nAnswer: 3",
    ]
    (tmp_path / "c.txt").write_bytes(b"\xef\xbb\xbfone\r\nmore\r\n\r\ntwo\r\n")
    assert load_calibration(tmp_path / "c.txt").texts == ["one\nmore", "two"]
    (tmp_path / "c.txt").write_text(" \n\n")
    with pytest.raises(NibbleflowError, match="no text"):
        load_calibration(tmp_path / "c.txt")
