"""The streaming recipes: max, search and gptq."""

import gc
import json
import re
import shutil
import subprocess
import sys

import pytest
import torch

from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.checkpoint.verify import verify
from nibbleflow.errors import CheckpointError, NibbleflowError, UsageError
from nibbleflow.quantize import run, stream
from nibbleflow.quantize.calibration import Calibration, load_calibration
from nibbleflow.quantize.options import STREAMING, Recipe
from nibbleflow.quantize.report import read_report
from tests.models.test_families import assert_matches_transformers
from tests.support.models import (
    FAMILIES,
    all_tensors,
    copy_of,
    editing_tensors,
    reference_logprobs,
    reference_model,
    write_model,
)
from tests.support.questions import publish_questions, sums
from tests.support.services import cli

MODELOPT = "modelopt:NVFP4_DEFAULT_CFG"
TEXT = load_calibration(None, 3000)
SHORT = load_calibration(None, 100)
# ModelOpt rounds kv_b_proj, which engines need in 16 bits, and gives two unfused matrices one scale.
UNLIKE_MODELOPT = {"deepseek_v3": "kv_b_proj", "deepseek_v2": "kv_b_proj|q_proj|kv_a_proj_with_mqa"}


def quantize(source, out, recipe, calibration=SHORT, device="cpu", **options):
    return run.quantize(Snapshot(str(source), source), out, Recipe(recipe, **options), calibration, device)


def assert_max_is_modelopt(source, tmp_path, device, differing=None):
    quantize(source, tmp_path / "max", "max", device=device)
    quantize(source, tmp_path / "modelopt", MODELOPT)
    actual = all_tensors(tmp_path / "max")
    expected = all_tensors(tmp_path / "modelopt")
    if differing:
        expected = {name: tensor for name, tensor in expected.items() if not re.search(differing, name)}
        actual = {name: tensor for name, tensor in actual.items() if not re.search(differing, name)}
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        if name.endswith("input_scale"):  # this also checks the quantizer's own forward pass
            assert float(actual[name]) == pytest.approx(float(tensor), rel=0.01), name
        else:
            assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape)
            assert torch.equal(actual[name].view(-1).view(torch.uint8), tensor.view(-1).view(torch.uint8)), (
                name
            )


@pytest.mark.parametrize("family", FAMILIES)
def test_max_writes_modelopts_bytes(tiny, tmp_path, family, device):
    assert_max_is_modelopt(tiny(family), tmp_path, device, UNLIKE_MODELOPT.get(family))


@pytest.mark.slow
def test_max_writes_modelopts_bytes_for_smollm(smollm, tmp_path):
    assert_max_is_modelopt(smollm, tmp_path, "cpu")


def test_compressed_tensors_converts_the_output(tiny, tmp_path):
    convert = pytest.importorskip("compressed_tensors.entrypoints.convert")
    quantize(tiny("qwen2"), tmp_path / "modelopt", "gptq")
    converter = convert.ModelOptNvfp4Converter(ignore=["lm_head"], targets=["re:.*_proj$"])
    convert.convert_checkpoint(
        tmp_path / "modelopt", tmp_path / "converted", converter, max_workers=1, device="cpu"
    )
    modelopt = all_tensors(tmp_path / "modelopt")
    converted = all_tensors(tmp_path / "converted")
    for module in verify(tmp_path / "modelopt").description.packed_modules:
        assert torch.equal(converted[f"{module}.weight_packed"], modelopt[f"{module}.weight"])
        for reciprocal, scale in (
            ("weight_global_scale", "weight_scale_2"),
            ("input_global_scale", "input_scale"),
        ):
            assert float(
                converted[f"{module}.{reciprocal}"] * modelopt[f"{module}.{scale}"]
            ) == pytest.approx(1)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "granitemoe"])
def test_each_recipe_loses_less_than_the_one_before(tiny, tmp_path, family, device):
    unseen = [byte % 256 for byte in load_calibration(None).tokenize(run.load_tokenizer(tiny()), 512)[-2]]
    expected = reference_logprobs(reference_model(tiny(family)), unseen)
    losses = []
    for recipe in STREAMING:
        quantize(tiny(family), tmp_path / recipe, recipe, TEXT, device)
        logprobs = reference_logprobs(reference_model(tmp_path / recipe), unseen)
        losses.append(float((expected.exp() * (expected - logprobs)).sum()))
    assert losses[2] < 0.7 * losses[1] < 0.65 * losses[0]
    assert_matches_transformers(tmp_path / "gptq", device)
    stored = all_tensors(tmp_path / "gptq")
    for name in (name for name in stored if name.endswith(("weight_scale_2", "input_scale"))):
        assert stored[name] == stored[name.replace("v_proj", "q_proj").replace("up_proj", "gate_proj")]


@pytest.mark.parametrize(("dtype", "shard_size"), [(torch.float16, "200KB"), (torch.float32, "1GB")])
def test_sources_and_outputs_of_any_type_and_sharding(tmp_path, dtype, shard_size, monkeypatch):
    source = write_model(tmp_path / "source", "qwen3_moe", dtype=dtype, shard_size=shard_size)
    quantize(source, tmp_path / "whole", "search")
    monkeypatch.setattr("nibbleflow.files.writer.SHARD_BYTES", 100_000)
    monkeypatch.setattr("nibbleflow.checkpoint.tensors.CHUNK_ELEMENTS", 250)
    monkeypatch.setattr("nibbleflow.quantize.calibrate.experts.EXPERT_BATCH_BYTES", 1)
    quantize(source, tmp_path / "split", "search")
    whole = all_tensors(tmp_path / "whole")
    split = all_tensors(tmp_path / "split")
    assert len(verify(tmp_path / "split").shards) > 3 and whole["lm_head.weight"].dtype == dtype
    assert all(torch.equal(split[name].float(), tensor.float()) for name, tensor in whole.items())


@pytest.mark.parametrize("recipe", STREAMING)
def test_zeros_extremes_and_unreached_experts(tiny, tmp_path, recipe):
    with editing_tensors(source := copy_of(tiny("qwen3_moe"), tmp_path / "source")) as tensors:
        for name in ("self_attn.v_proj", "self_attn.o_proj", "mlp.experts.1.down_proj"):
            tensors[f"model.layers.0.{name}.weight"].zero_()
        blocks = tensors["model.layers.1.mlp.experts.0.down_proj.weight"][0].view(-1, 16)
        blocks[0] = 10
        blocks[1] = 1e-6
        blocks[2] = 0
    manifest = quantize(source, tmp_path / "out", recipe, Calibration("one token", ["a"]))
    assert "4 experts got no calibration token" in manifest.provenance.notes[0]
    report = read_report(tmp_path / "out")
    assert max(entry.weight_error for entry in report.tensors) < 0.2 and len(report.unreached_experts()) == 4
    assert_matches_transformers(tmp_path / "out", "cpu")


def test_excludes_match_whole_names(tmp_path):
    source = write_model(tmp_path / "source", "qwen3_moe", num_hidden_layers=11, num_experts=2)
    patterns = ("model.layers.1.*", "*.mlp.gate", "re:.*lm_head", "*.3.self_attn.k_proj", "*.4.*.0.up_proj")
    notes = quantize(source, tmp_path / "out", "gptq", exclude=patterns, weight_only=True).provenance.notes
    description = verify(tmp_path / "out").description
    unquantized = {name.removesuffix(".weight") for name in all_tensors(source) if "_proj" in name}
    unquantized -= description.packed_modules
    assert {name.split(".")[2] for name in unquantized} == {"1", "3", "4"} and len(unquantized) == 10 + 3 + 6
    assert description.format == "W4A16_NVFP4" and "engines fuse them" in notes[0]
    assert_matches_transformers(tmp_path / "out", "cpu")


def test_a_width_of_100_stays_unquantized_with_the_reason(tmp_path):
    manifest = quantize(write_model(tmp_path / "source", intermediate_size=100), tmp_path / "out", "gptq")
    assert "down_proj stays in 16 bits: its width 100" in manifest.provenance.notes[0]
    assert_matches_transformers(tmp_path / "out", "cpu")


def test_refusals_leave_nothing_behind(tiny, tmp_path, monkeypatch):
    for pattern, cause in (
        ("model.layer.1", "matches no module"),
        ("re:(", "not a regular"),
        ("*", "Nothing"),
    ):
        with pytest.raises(UsageError, match=cause):
            quantize(tiny(), tmp_path / "out", "max", exclude=(pattern,))
    with pytest.raises(UsageError, match="W4A16_NVFP4_CFG"):
        Recipe(MODELOPT, weight_only=True)
    with editing_tensors(source := copy_of(tiny(), tmp_path / "source")) as tensors:
        tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = torch.inf
    for recipe in STREAMING:
        with pytest.raises(CheckpointError, match=r"1.mlp.up_proj.weight: holds NaN or infinity"):
            quantize(source, tmp_path / "out", recipe)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 9, 0))
    with pytest.raises(NibbleflowError, match="GB free"):
        quantize(tiny(), tmp_path / "out", "max")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_the_callers_objects_can_be_collected_again_after_a_failure(tmp_path):
    frozen = gc.get_freeze_count()
    with pytest.raises(NibbleflowError):
        quantize(tmp_path / "absent", tmp_path / "out", "max")
    assert gc.get_freeze_count() <= frozen


def test_an_interrupted_run_resumes_to_the_same_bytes(tmp_path, monkeypatch, device):
    source = write_model(tmp_path / "source", "qwen3_moe", num_hidden_layers=4)
    layers = []
    expected = quantize(source, tmp_path / "whole", "gptq", device=device)
    quantize_layer = stream.StreamingRun._quantize_layer

    def interrupted_once(self, index, *arguments):
        quantize_layer(self, index, *arguments)
        layers.append(index)
        if layers == [0, 1, 2]:
            with pytest.raises(NibbleflowError, match="Another process is writing"):
                quantize(source, tmp_path / "out", "gptq", device=device)
            raise KeyboardInterrupt

    monkeypatch.setattr(stream, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(stream.StreamingRun, "_quantize_layer", interrupted_once)
    for first_recipe, resumed in (("gptq", [2, 3]), ("search", [0, 1, 2, 3])):
        layers.clear()
        with pytest.raises(KeyboardInterrupt):
            quantize(source, tmp_path / "out", first_recipe, device=device)
        assert not (tmp_path / "out").exists()
        assert quantize(source, tmp_path / "out", "gptq", device=device) == expected
        assert layers[3:] == resumed and not list(tmp_path.rglob(".*"))
        shutil.rmtree(tmp_path / "out")


@pytest.mark.slow
def test_memory_does_not_grow_with_the_layers(tmp_path):
    def peak_bytes(layers):
        shape = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": layers}
        source = write_model(tmp_path / f"source{layers}", dtype=torch.float32, **shape)
        script = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))\n"
        script += "import nibbleflow.__main__"
        flags = ["--recipe=max", "--calibration-tokens=500", "--device=cpu"]
        command = [sys.executable, "-c", script, "quantize", source, tmp_path / f"out{layers}", *flags]
        return int(subprocess.check_output(command, text=True).partition("VmHWM:")[2].split()[0]) * 1024

    small = peak_bytes(3)
    large = peak_bytes(30)
    assert large < 1.2 * small and verify(tmp_path / "source30").size > 0.5 * small


def test_the_command_with_a_hub_data_set(tiny, hub, tmp_path):
    publish_questions(hub, "owner/sums", tmp_path / "sums", test=sums(0, 3), train=sums(50, 9))
    flags = ["--recipe", "gptq", "--calibration", "hf://datasets/owner/sums", "--device", "cpu"]
    result = cli("quantize", tiny(), tmp_path / "out", *flags, "--exclude", "*.0.mlp.*", "--json")
    assert result["calibration"]["sequences"] == 9 and hub.downloads == ["main/train-00000-of-00001.parquet"]
    report = json.loads((tmp_path / "out" / "quantization_report.json").read_text())
    assert (len(report["tensors"]), len(report["drift"])) == (11, 2) and 0 < report["drift"][0] < 0.3
