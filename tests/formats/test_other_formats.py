"""compressed-tensors and AWQ: served, verified, reloaded and, the former, written."""

import runpy

import pytest
import torch
from safetensors.torch import save_file

from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.checkpoint.verify import verify
from nibbleflow.errors import CheckpointError, UnsupportedError
from nibbleflow.formats.awq import AwqTensors, dequantize_awq
from nibbleflow.quantize.calibration import load_calibration
from nibbleflow.quantize.options import Recipe
from nibbleflow.quantize.run import quantize
from tests.models.test_families import assert_matches_transformers
from tests.support.driver import Driver, random_tokens
from tests.support.formats import decode_awq, encode_awq
from tests.support.models import (
    all_tensors,
    as_awq,
    copy_of,
    editing_json,
    editing_tensors,
    reference_logprobs,
    reference_model,
)

COMPRESSED = "compressed-tensors"
DOWN = "model.layers.1.mlp.down_proj"


def export(source, out, format_name=COMPRESSED, **recipe):
    quantize(
        Snapshot("m", source),
        out,
        Recipe("max", format=format_name, **recipe),
        load_calibration(None, 200),
        "cpu",
    )
    return out


@pytest.fixture(scope="module")
def compressed(tiny, tmp_path_factory):
    return export(tiny("qwen2"), tmp_path_factory.mktemp("compressed"))


def test_autoawq_reads_the_same_weights(peers):
    weight = torch.randn(48, 128, generator=torch.Generator().manual_seed(0))
    stored = encode_awq(weight, 32)
    stored["scales"] = stored["scales"].float()
    expected = runpy.run_path(peers / "awq/utils/packing_utils.py")["dequantize_gemm"](
        *stored.values(), 4, 32
    ).T
    assert torch.equal(dequantize_awq(AwqTensors(*stored.values())), expected)
    assert torch.equal(decode_awq(**stored), expected) and (expected - weight).abs().max() < 0.25


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {"group": 128, "unconverted": ["layers.1.self_attn.o_proj"]}),
        ("qwen3_moe", {"group": 32}),
        ("qwen3_moe", {"unannounced": ["0.self_attn.k_proj", "1.mlp.experts.2.up_proj"]}),
        ("deepseek_v2", {}),
        # As in public exports of DeepSeek-R1, where q_a_proj is fused with it and has 4 bits.
        ("deepseek_v3", {"unconverted": ["self_attn.kv_a_proj_with_mqa"]}),
        ("deepseek_v3", {"unannounced": ["kv_a_proj_with_mqa"]}),
    ],
)
def test_awq_is_its_dequantized_weights(tiny, tmp_path, family, options, device):
    folder = as_awq(tiny(family), tmp_path / "awq", **options)
    assert verify(folder).description.format == "AWQ"
    assert_matches_transformers(folder, device)


def test_reloading_awq_whole_and_in_part(tiny, tmp_path, placement):
    a, b = (as_awq(tiny("qwen2", seed), tmp_path / str(seed), unannounced=["v_proj"]) for seed in (0, 1))
    driver = Driver(a, **placement)
    assert driver.reload(b).success and driver.signature() == Driver(b, **placement).signature()
    (update := tmp_path / "update").mkdir()
    changed = {name: tensor for name, tensor in all_tensors(a).items() if name.startswith(DOWN)}
    save_file(changed, update / "model.safetensors")
    with editing_tensors(b) as tensors:
        tensors |= changed
    assert driver.reload(update, partial=True).success
    assert driver.checksum() == Driver(b, **placement).checksum()
    other_group = as_awq(tiny("qwen2"), tmp_path / "other", 32, unannounced=["v_proj"])
    assert "group_size is 32, not 64" in driver.reload(other_group).message
    assert "W4A16_NVFP4, not AWQ" in driver.reload(tiny("qwen2", nvfp4=True)).message


def test_the_two_formats_of_nvfp4_replace_each_other(tiny, compressed, tmp_path, device):
    modelopt = export(tiny("qwen2"), tmp_path / "modelopt", "modelopt")
    driver = Driver(modelopt, device, emulate_w4a4=True)
    before = driver.signature()
    scales = driver.engine.backend.arena.live.tensors["0.qkv.input_scale"]
    expected = scales.clone()
    assert driver.reload(compressed).success and driver.signature()[0][0] == before[0][0]
    torch.testing.assert_close(scales, expected)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt2"])
def test_an_export_is_served(tiny, tmp_path, family, device):
    folder = export(tiny(family), tmp_path / "out", exclude=("*.1.mlp.*",))
    assert not (folder / "hf_quant_config.json").exists()
    assert_matches_transformers(folder, device)


@pytest.mark.filterwarnings("ignore")
def test_transformers_loads_an_export_through_compressed_tensors(tiny, tmp_path):
    pytest.importorskip("compressed_tensors")
    import transformers

    folder = export(tiny("qwen2"), tmp_path / "out", weight_only=True)
    tokens = random_tokens(30)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).requires_grad_(
        False
    )
    exported = reference_logprobs(reference_model(folder), tokens)
    source = reference_logprobs(reference_model(tiny("qwen2")), tokens)
    assert (reference_logprobs(loaded, tokens) - exported).abs().mean() < 0.2 * (
        source - exported
    ).abs().mean()


def test_targets_may_name_the_quantized_modules(tiny, tmp_path):
    folder = copy_of(export(tiny(), tmp_path / "out", exclude=("*.self_attn",)), tmp_path / "copy")
    with editing_json(folder / "config.json") as config:
        config["quantization_config"]["ignore"] = []
        config["quantization_config"]["config_groups"]["group_0"]["targets"] = ["re:.*mlp.*_proj$"]
    assert len(verify(folder).description.packed_modules) == 6


@pytest.mark.parametrize(
    ("format_name", "suffix", "value", "named"),
    [
        (COMPRESSED, "weight_global_scale", 0, "not a finite, positive scale"),
        (COMPRESSED, "weight_packed", None, "weight_packed: missing"),
        ("awq", "scales", torch.nan, "scales: holds NaN"),
        ("awq", "qzeros", None, "qzeros: missing"),
    ],
)
def test_damage_is_named_by_verify_and_the_loader(
    tiny, compressed, tmp_path, format_name, suffix, value, named
):
    folder = (
        as_awq(tiny(), tmp_path / "model")
        if format_name == "awq"
        else copy_of(compressed, tmp_path / "model")
    )
    with editing_tensors(folder) as tensors:
        if value is None:
            del tensors[f"{DOWN}.{suffix}"]
        else:
            tensors[f"{DOWN}.{suffix}"].view(-1)[-1] = value
    for read in (verify, Driver):
        with pytest.raises(CheckpointError, match=named):
            read(folder)


@pytest.mark.parametrize(
    ("format_name", "change", "named"),
    [
        (COMPRESSED, {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (
            COMPRESSED,
            {"config_groups": {"g": {"targets": [], "format": "pack-quantized"}}},
            "format pack-quantized",
        ),
        (COMPRESSED, {"ignore": [DOWN]}, "stored packed, but the configuration excludes"),
        ("awq", {"version": "gemv"}, "version gemv"),
        ("awq", {"bits": 8}, "8 bits"),
        ("awq", {"group_size": 96}, "not a multiple of 96"),
        ("awq", {"modules_to_not_convert": ["down_proj"]}, "stored packed, but the configuration excludes"),
        ("awq", {"quant_method": "gptq"}, "format gptq"),
    ],
)
def test_other_variants_are_refused_by_name(tiny, compressed, tmp_path, format_name, change, named):
    folder = (
        as_awq(tiny(), tmp_path / "model")
        if format_name == "awq"
        else copy_of(compressed, tmp_path / "model")
    )
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] |= change
    with pytest.raises((UnsupportedError, CheckpointError), match=named):
        verify(folder)
