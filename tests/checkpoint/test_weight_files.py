"""Every weight file in a folder is used, is a known copy, or is named."""

import os
import shutil
import time

import pytest
from safetensors.torch import save_file

from nibbleflow.checkpoint.doubts import checkpoint_warnings
from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.checkpoint.verify import manifest_for, verify
from nibbleflow.errors import CheckpointError
from nibbleflow.quantize.calibration import load_calibration
from nibbleflow.quantize.options import Recipe
from nibbleflow.quantize.run import quantize
from nibbleflow.registry.locate import locate
from tests.support.adapters import write_adapter
from tests.support.architectures import write_architecture
from tests.support.models import all_tensors, copy_of, editing_json, write_model
from tests.support.services import cli


def export(source, out):
    return quantize(Snapshot("source", source), out, Recipe("max", (), True), load_calibration(None), "cpu")


@pytest.fixture
def folder(tiny, tmp_path):
    return copy_of(tiny(), tmp_path / "model")


@pytest.fixture
def over_shards(tiny, tmp_path):
    folder = write_model(tmp_path / "both", seed=1, shard_size="300KB")
    shutil.copy(tiny() / "model.safetensors", folder)
    return folder


def warnings_of(folder):
    return " ".join(checkpoint_warnings(verify(folder)))


def test_a_new_file_beside_an_older_saves_shards_is_refused_by_name(over_shards):
    with pytest.raises(CheckpointError, match=r"model.safetensors: lies beside model-00001-of"):
        verify(over_shards)


def test_on_the_hub_that_clash_goes_as_in_transformers(over_shards, hub, tiny):
    hub.publish("owner/both", over_shards)
    served = locate("owner/both").path
    assert [path.name for path in served.glob("model*")] == ["model.safetensors"]
    assert manifest_for(served).weight_version == manifest_for(tiny()).weight_version


def test_a_stale_index_is_named_and_not_passed_on(over_shards, tiny, tmp_path):
    for shard in over_shards.glob("model-*"):
        shard.unlink()
    assert "model.safetensors.index.json is stale" in warnings_of(over_shards)
    manifest = manifest_for(over_shards)
    assert manifest.weight_version == manifest_for(tiny()).weight_version
    assert "model.safetensors.index.json" not in manifest.files
    assert "is stale" in export(over_shards, tmp_path / "out").provenance.notes[0]


def test_other_weights_in_the_folder_are_named(folder, tiny):
    assert warnings_of(folder) == ""
    for name in ("consolidated.safetensors", "optimizer.safetensors", "pytorch_model.bin"):
        shutil.copy(folder / "model.safetensors", folder / name)
    assert warnings_of(folder) == ""

    shutil.copy(folder / "model.safetensors", folder / "model_final.safetensors")
    write_adapter(folder / "math", tiny())
    (folder / "checkpoint-900").mkdir()
    for newer in ("pytorch_model.bin", "checkpoint-900/trainer_state.json"):
        (folder / newer).touch()
        os.utime(folder / newer, (time.time() + 3600,) * 2)
    warnings = warnings_of(folder)
    for name in (
        "model_final.safetensors are not",
        "adapter in math",
        "pytorch_model.bin is not",
        "-900 is not",
    ):
        assert name in warnings


def test_weights_that_the_configuration_names_are_never_passed_over(folder, tmp_path):
    shutil.copy(folder / "model.safetensors", folder / "ema.safetensors")
    with editing_json(folder / "config.json") as config:
        config["transformers_weights"] = "ema.safetensors"
    with pytest.raises(CheckpointError, match=r"transformers_weights names ema\.safetensors"):
        verify(folder)
    (folder / "model.safetensors").unlink()
    export(folder, tmp_path / "out")
    assert "transformers_weights" not in (tmp_path / "out/config.json").read_text()


def test_training_state_is_no_part_of_a_model(folder, tmp_path):
    plain = manifest_for(folder)
    for name in (
        "optimizer.pt",
        "scheduler.pt",
        "rng_state_0.pth",
        "trainer_state.json",
        "training_args.bin",
    ):
        (folder / name).write_bytes(b"state")
    assert manifest_for(folder).version == plain.version
    cli("push", folder, "--name", "trained", "--store", tmp_path / "store")
    assert {path.name for path in (tmp_path / "store").glob("models/trained/versions/*/*")} == {
        *plain.files,
        "nibbleflow.json",
    }


@pytest.mark.parametrize("model_type", ["llama", "olmo2"])
@pytest.mark.parametrize(
    "rename", ["_orig_mod.{}".format, lambda name: name.replace(".mlp.", "._orig_mod.mlp.")]
)
def test_names_that_torch_compile_has_changed_give_the_same_export(tmp_path, model_type, rename):
    source = write_architecture(tmp_path / "source", model_type)
    expected = export(source, tmp_path / "plain").weight_version
    save_file(
        {rename(name): tensor for name, tensor in all_tensors(source).items()}, source / "model.safetensors"
    )
    assert export(source, tmp_path / "out").weight_version == expected
