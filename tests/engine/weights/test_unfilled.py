"""Weights that are half there are refused, by both engines, and real zeros are not."""

import os
import random
import shutil

import pytest
import torch
from safetensors.torch import save_file

from nibbleflow import EngineClient
from nibbleflow.checkpoint.folder import open_weights
from nibbleflow.checkpoint.manifest import MANIFEST, Provenance, build_manifest
from nibbleflow.engine.weights import reader, unfilled
from nibbleflow.errors import CheckpointError
from tests.support.architectures import write_architecture
from tests.support.driver import Driver
from tests.support.models import all_tensors, copy_of, editing_tensors, write_model

SHARD = "model.safetensors"
ENGINES = ["builtin", "reference"]
PAGE = 4096


def write_sparsely(path, content):
    """Write a file with a hole for each page of zeros, as `cp --sparse=always` and ZFS do."""
    path.unlink()
    with path.open("wb") as file:
        file.truncate(len(content))
        for start in range(0, len(content), PAGE):
            if (page := content[start : start + PAGE]).strip(b"\0"):
                os.pwrite(file.fileno(), page, start)


def leave_out(path, start, end=None, holes=True):
    """Leave a file as a writer would that has sized it, and written all but this range."""
    content = bytearray(path.read_bytes())
    content[start:end] = bytes(len(content[start:end]))
    if holes:
        write_sparsely(path, content)
    else:
        path.write_bytes(content)


def require_filled(folder, **options):
    weights = open_weights(folder)
    with reader.CheckpointFiles(weights) as files:
        unfilled.require_filled(weights, files.fds, **options)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("nvfp4", [False, True])
def test_a_sized_shard_is_refused_by_a_reload_and_a_start(tiny, tmp_path, engine, nvfp4, device):
    driver = Driver(tiny("qwen2", 0, nvfp4), device, engine=engine)
    before = driver.checksum()
    source = tiny("qwen2", 1, nvfp4)
    folder = copy_of(source, tmp_path / "b")
    size = (folder / SHARD).stat().st_size
    for holes in (True, False):
        for start, end in [(size // 2, None), (size - 2000, None), (size // 3, size // 2)]:
            shutil.copy(source / SHARD, folder)
            leave_out(folder / SHARD, start, end, holes)
            assert f"{SHARD}: not filled" in driver.reload(folder).message
    assert driver.checksum() == before
    with pytest.raises(CheckpointError, match="not filled"):
        Driver(folder, device, engine=engine)
    shutil.copy(source / SHARD, folder)
    assert driver.reload(folder).success


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "gpt2"])
def test_a_writer_that_stops_before_any_matrix_of_any_shard(tmp_path, family):
    folder = write_model(tmp_path, family, shard_size="300KB")
    weights = open_weights(folder)
    require_filled(folder)
    for name, tensor in weights.tensors.items():
        if tensor.end - tensor.start > 2 * PAGE or name == "model.norm.weight":
            content = (folder / tensor.shard).read_bytes()
            leave_out(folder / tensor.shard, tensor.start)
            with pytest.raises(CheckpointError, match=f"{tensor.shard}: not filled"):
                require_filled(folder)
            (folder / tensor.shard).write_bytes(content)


@pytest.mark.parametrize("engine", ENGINES)
def test_one_unwritten_part_of_a_large_shard(tmp_path, engine):
    """A download in parts may lack one that no probe meets, in a file whose space was allocated."""
    folder = write_model(tmp_path, "llama", vocab_size=300_000, num_hidden_layers=1)
    leave_out(folder / SHARD, reader.HASH_BLOCK, 2 * reader.HASH_BLOCK, holes=False)
    require_filled(folder, probe_large_shards=False)
    with pytest.raises(CheckpointError, match="not filled: 4,194,3"):
        Driver(folder, engine=engine)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("holes", [False, True])
def test_real_zeros_are_served(tmp_path, engine, holes):
    settings = {"attention_bias": True, "vocab_size": 512}
    folder = write_model(tmp_path / "whole", "qwen3_moe", **settings)
    driver = Driver(folder, engine=engine)
    zeroed = ["bias"] if holes else ["bias", "experts.2.", "experts.3.", "1.self_attn.o_proj"]
    with editing_tensors(folder) as tensors:
        for name, tensor in tensors.items():
            if any(part in name for part in zeroed):
                tensor.zero_()
        tensors["lm_head.weight"][257:] = 0
        tensors["model.embed_tokens.weight"][257:] = 0
    if holes:
        write_sparsely(folder / SHARD, (folder / SHARD).read_bytes())
    assert driver.reload(folder).success


@pytest.mark.parametrize(
    "last",
    ["lm_head.weight", "model.layers.0.self_attn.v_proj.bias", "model.layers.1.mlp.experts.3.up_proj.weight"],
)
def test_real_zeros_may_end_a_shard(tmp_path, last):
    folder = write_model(tmp_path, "qwen3_moe", attention_bias=True, vocab_size=512)
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if name > last]:
            del tensors[name]
        tensors[last][257 if last == "lm_head.weight" else 0 :] = 0
    assert (folder / SHARD).read_bytes().endswith(bytes(256))
    require_filled(folder)


def test_a_shard_of_experts_alone(tmp_path):
    """One expert may be zero, but not most of a shard, nor a hole."""
    experts = {f"mlp.experts.{index}.up_proj.weight": torch.randn(64, 64) for index in range(8)}
    for first, end, holes in [(0, None, False), (2, None, False), (2, 3, True)]:
        save_file(experts, tmp_path / SHARD)
        starts = sorted(tensor.start for tensor in open_weights(tmp_path).tensors.values())
        leave_out(tmp_path / SHARD, starts[first], end and starts[end], holes)
        with pytest.raises(CheckpointError, match=f"not filled.*experts.{first}"):
            require_filled(tmp_path)


def test_a_save_that_is_interrupted_anywhere(tiny, tmp_path):
    folder = copy_of(tiny(), tmp_path / "m")
    content = (folder / SHARD).read_bytes()
    data_start = 8 + len(open_weights(folder).shards[0].header)
    for written in random.Random(0).sample(range(data_start, len(content) - unfilled.PROBE_BYTES), 100):
        (folder / SHARD).write_bytes(content[:written])
        os.truncate(folder / SHARD, len(content))
        with pytest.raises(CheckpointError, match="not filled"):
            require_filled(folder)


def test_norms_that_are_centred_on_zero_may_end_a_shard(tmp_path):
    folder = write_architecture(tmp_path / "gemma", "gemma2", 0)
    with editing_tensors(folder) as tensors:
        for name in tensors:
            if "norm" in name:
                tensors[name].zero_()
    assert (folder / SHARD).read_bytes().endswith(bytes(unfilled.PROBE_BYTES))
    Driver(folder)


def test_a_manifest_vouches_for_any_zeros(tiny, tmp_path):
    folder = copy_of(tiny(), tmp_path / "m")
    leave_out(folder / SHARD, -50_000)
    (folder / MANIFEST).write_bytes(build_manifest(open_weights(folder), Provenance()).to_bytes())
    for engine in ENGINES:
        Driver(folder, engine=engine)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_reload_between_two_shards_of_a_save(tmp_path, engine):
    old, new = (write_model(tmp_path / str(seed), "qwen2", seed, shard_size="300KB") for seed in (0, 1))
    driver = Driver(old, engine=engine)
    version = driver.engine.info["weight_version"]
    assert EngineClient.hash_weights(old) == version
    expected = EngineClient.hash_weights(new)
    first, *others = sorted(new.glob("*.safetensors"))
    shutil.copy(first, old)
    reply = driver.reload(old, expected_weight_hash=expected, weight_version="step-2")
    assert f"not the expected {expected}" in reply.message and reply.details["weight_version"] == version
    for shard in others:
        shutil.copy(shard, old)
    reply = driver.reload(old, expected_weight_hash=expected, weight_version="step-2")
    assert (reply.details["weight_version"], reply.details["weight_hash"]) == ("step-2", expected)


def test_a_partial_update_is_expected_by_the_hash_of_its_own_files(tiny, tmp_path):
    norm = all_tensors(tiny())["model.norm.weight"]
    save_file({"model.norm.weight": torch.ones_like(norm)}, tmp_path / "update.safetensors")
    driver = Driver(tiny())
    assert not driver.reload(tmp_path, partial=True, expected_weight_hash="0").success
    expected = EngineClient.hash_weights(tmp_path, partial=True)
    assert driver.reload(tmp_path, partial=True, expected_weight_hash=expected).success
