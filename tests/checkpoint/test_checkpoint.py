"""Reading formats, and naming what is wrong with a folder."""

import os
import random
import shutil
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nibbleflow.checkpoint.description import describe
from nibbleflow.checkpoint.verify import verify
from nibbleflow.errors import CheckpointError, NibbleflowError, UnsupportedError
from nibbleflow.formats.bits import unusable_bits
from nibbleflow.formats.nvfp4 import PackedNvfp4, dequantize
from nibbleflow.formats.quantization import Nvfp4
from nibbleflow.formats.values import DTYPES, find_unusable
from nibbleflow.kernels.fp4.packing import encode
from tests.support.formats import decode_nvfp4
from tests.support.models import copy_of, editing_json, editing_tensors, flip_byte
from tests.support.services import cli

ATTENTION = "model.layers.0.self_attn"


@pytest.fixture
def packed(tiny, tmp_path):
    return copy_of(tiny(nvfp4=True), tmp_path / "model")


def faults_of(folder):
    with pytest.raises(CheckpointError) as caught:
        verify(folder)
    return [str(fault) for fault in caught.value.faults]


def test_every_code_and_scale_dequantizes_as_defined():
    codes = torch.arange(256, dtype=torch.uint8).repeat(127, 1)
    scales = torch.arange(127, dtype=torch.uint8)[:, None].repeat(1, 32).view(torch.float8_e4m3fn)
    stored = (codes, scales, torch.tensor(0.25))
    assert torch.equal(dequantize(PackedNvfp4(*stored)), decode_nvfp4(*stored))


def test_ties_go_to_the_even_code():
    values = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 9, -0.1, -0.26, -2.6, -5.1, 0, 1, 2.4, 4.9]])
    scales = torch.ones(1, 1).to(torch.float8_e4m3fn)
    packed = PackedNvfp4(encode(values[None], scales[None], torch.ones(1))[0], scales, torch.tensor(1.0))
    assert dequantize(packed)[0].tolist() == [0, 1, 1, 2, 2, 4, 4, 6, 0, -0.5, -3, -6, 0, 1, 2, 4]
    assert packed.codes[0, 4] & 15 == 8


@pytest.mark.parametrize(
    ("module", "excluded"),
    {
        "model.layers.1.mlp.up_proj": True,
        "model.layers.10.mlp.up_proj": False,
        "model.layers.10.mlp.gate": True,
        "model.layers.10.mlp.gate_proj": False,
        "lm_head": True,
        "model.layers.2.self_attn.q_proj": True,
        "model.layers.20.self_attn.q_proj": False,
    }.items(),
)
def test_excludes_are_names_globs_or_patterns(module, excluded):
    quantization = Nvfp4("NVFP4", ("model.layers.1.*", "*.mlp.gate", "re:.*lm_head", "model.layers.2"))
    assert quantization.excludes_module(module) == excluded


def test_either_file_may_declare_the_format(packed, tmp_path):
    other = copy_of(packed, tmp_path / "other")
    (other / "hf_quant_config.json").unlink()
    with editing_json(packed / "config.json") as config:
        del config["quantization_config"]
    assert verify(packed).description == verify(other).description
    (packed / "hf_quant_config.json").unlink()
    assert "stored packed, but the configuration declares no quantization" in faults_of(packed)[0]


def test_an_excluded_module_that_is_stored_packed_is_a_contradiction(packed):
    with editing_json(packed / "hf_quant_config.json") as config:
        config["quantization"]["exclude_modules"].append(f"{ATTENTION}.o_proj")
    assert faults_of(packed)[0].endswith(
        "o_proj.weight: stored packed, but the configuration excludes it from quantization"
    )


def test_a_stored_qkv_projection_is_refused(packed):
    with editing_tensors(packed) as tensors:
        tensors[f"{ATTENTION}.qkv_proj.weight"] = torch.cat(
            [tensors.pop(f"{ATTENTION}.{p}_proj.weight") for p in "qkv"]
        )
    faults = faults_of(packed)
    assert (
        f"{ATTENTION}.q_proj.weight: missing" in faults and "qkv_proj.weight: not a tensor of" in faults[-1]
    )


def test_w4a4_needs_its_input_scales(packed):
    for name in ("config.json", "hf_quant_config.json"):
        (packed / name).write_text((packed / name).read_text().replace("W4A16_NVFP4", "NVFP4"))
    assert f"{ATTENTION}.q_proj.input_scale: missing" in faults_of(packed)


def test_the_command_names_every_fault(packed):
    assert cli("verify", packed, "--json")["format"] == "W4A16_NVFP4"
    with editing_tensors(packed) as tensors:
        tensors[f"{ATTENTION}.k_proj.weight_scale"].view(torch.uint8)[0, 0] = 0x7F
        tensors[f"{ATTENTION}.v_proj.weight_scale_2"].zero_()
        tensors["model.norm.weight"][3] = torch.inf
    (packed / "tokenizer.json").write_text("{}")
    subjects = [fault["subject"] for fault in cli("verify", packed, "--json", status=1)["faults"]]
    assert subjects == [
        f"{ATTENTION}.k_proj.weight_scale",
        f"{ATTENTION}.v_proj.weight_scale_2",
        "model.norm.weight",
        "tokenizer.json",
    ]


def test_a_manifest_catches_a_flipped_bit(tiny, tmp_path):
    folder = shutil.copytree(tiny(nvfp4=True), tmp_path / "model")
    flip_byte(folder / "model.safetensors")
    assert faults_of(folder)[0].startswith("model.safetensors: its content differs")


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (lambda data: data[:-1], "its header describes"),
        (lambda data: data + b"\0", "its header describes"),
        (lambda data: data[:100], "cut short"),
        (lambda _: b"<html>Not found</html>", "a web page"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_shard_is_the_only_fault(packed, content, problem):
    shard = packed / "model.safetensors"
    shard.write_bytes(content(shard.read_bytes()))
    (fault,) = faults_of(packed)
    assert fault.startswith("model.safetensors") and problem in fault


def test_what_is_never_opened(packed):
    (packed / "model.safetensors").rename(packed / "pytorch_model.bin")
    assert "pickled weights are never loaded" in faults_of(packed)[0]
    os.mkfifo(packed / "model.safetensors")
    assert faults_of(packed) == ["model.safetensors: not a regular file"]
    (packed / "model.safetensors.index.json").write_text('{"weight_map": {"x": "../other.safetensors"}}')
    assert "not in the folder" in faults_of(packed)[0]


def test_files_saved_by_windows_editors(packed):
    for path in packed.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert verify(packed).description.format == "W4A16_NVFP4"


def test_a_damaged_header_never_crashes(packed):
    shard = packed / "model.safetensors"
    rng = random.Random(0)
    refused = 0
    whole = shard.read_bytes()
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[rng.randrange(8 + int.from_bytes(whole[:8], "little"))] = rng.choice(
            b'0123456789-.e",[]{}x\0'
        )
        shard.write_bytes(damaged)
        try:
            verify(packed)
        except CheckpointError:
            refused += 1
    assert refused > 130


junk = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 300) | st.floats(-1, 1e9) | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["quant_algo", "type", "x"]), inner)
    ),
    max_leaves=3,
)


@given(st.data())
def test_a_malformed_configuration_never_crashes(tiny, tmp_path_factory, data):
    folder = copy_of(tiny("qwen3_moe"), tmp_path_factory.mktemp("config") / "model")
    with editing_json(folder / "config.json") as config:
        config[data.draw(st.sampled_from([*config, "quantization_config", "rope_scaling"]))] = data.draw(junk)
    with suppress(NibbleflowError):
        assert len(verify(folder).tensors) == len(verify(tiny("qwen3_moe")).tensors)


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "Qwen--Qwen3-8B": ("16-bit", 0),
        "Qwen--Qwen3-30B-A3B": ("16-bit", 0),
        "nvidia--Qwen3-30B-A3B-NVFP4": ("NVFP4", 48 * (4 + 128 * 3)),
        "nvidia--Qwen3-235B-A22B-NVFP4": ("NVFP4", 94 * (4 + 128 * 3)),
        "Qwen--Qwen3-Next-80B-A3B-Instruct": ("16-bit", 0),
        "deepseek-ai--DeepSeek-V2-Lite": ("16-bit", 0),
        "inclusionAI--Ling-1T": ("16-bit", 0),
        "mistralai--Mixtral-8x7B-v0.1": ("16-bit", 0),
        "nvidia--DeepSeek-V3.1-NVFP4": ("NVFP4", 61 + 3 * 3 + 58 * 257 * 3),
        "nvidia--Gemma-4-26B-A4B-NVFP4": ("NVFP4", 30 * 128 * 3),
        "nvidia--Gemma-4-31B-IT-NVFP4": ("NVFP4", 60 * 3),
        "nvidia--Kimi-K2.6-NVFP4": ("NVFP4", 60 * 384 * 3),
        "nvidia--Qwen3.5-122B-A10B-NVFP4": ("NVFP4", 48 * 256 * 3),
        "nvidia--Qwen3.6-27B-NVFP4": ("MIXED_PRECISION", 64 * 3 + 16 * 4 + 48 * 3),
        "nvidia--Qwen3.6-35B-A3B-NVFP4": ("MIXED_PRECISION", 40 * 257 * 3 + 10 * 4 + 30 * 3),
    }.items(),
)
def test_published_configurations(shared, name, expected):
    description = describe(shared / "configs" / name)
    assert (description.format, len(description.packed_modules)) == expected


@pytest.mark.parametrize(
    ("name", "named"),
    {
        "configs/nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4": "NemotronH",
        "configs/deepseek-ai--DeepSeek-V3": "FP8 weights",
        "configs/nvidia--DeepSeek-V4-Flash-NVFP4": "DeepseekV4",
    }.items(),
)
def test_published_checkpoints_that_the_built_in_engine_lacks(shared, name, named):
    with pytest.raises(UnsupportedError, match=named):
        describe(shared / name)


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32", "F8_E4M3"])
@pytest.mark.parametrize("suffix", ["weight", "weight_scale_2"])
def test_verify_and_the_loader_refuse_the_same_values(dtype, suffix):
    bits = np.arange(1 << 16).astype("u1" if dtype == "F8_E4M3" else "u2")[:, None]
    bits = bits.astype("u4") << 16 | bits & 1 if dtype == "F32" else bits
    flags, problem = find_unusable(suffix, torch.from_numpy(bits.view("u1")).view(DTYPES[dtype]))
    bit_flags, bit_problem = unusable_bits(suffix, dtype, bits)
    assert (bit_flags.tolist(), bit_problem) == (flags.tolist(), problem) and flags.any()
