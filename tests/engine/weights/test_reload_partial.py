"""A partial update gives the bytes of a cold start on the merged checkpoint."""

import random

import pytest
import torch
from safetensors.torch import save_file

from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.quantize.recipes.coarse import round_coarsely
from tests.support.driver import Driver
from tests.support.models import all_tensors, copy_of, editing_json, editing_tensors, write_model

UP = "model.layers.1.mlp.up_proj"
NORM = "model.norm.weight"


def write_partial(folder, tensors):
    folder.mkdir()
    save_file(tensors, folder / "some.safetensors")
    return folder


def modules_of(folder, modules):
    return {name: t for name, t in all_tensors(folder).items() if name.rpartition(".")[0] in modules}


def assert_updates_accumulate(a, b, tmp_path, placement, choices):
    driver = Driver(a, max_running_requests=2, **placement)
    merged = copy_of(a, tmp_path / "merged")
    versions = {driver.engine.info["weight_version"]}
    for number, modules in enumerate(choices):
        before = driver.checksum()
        with editing_tensors(merged) as tensors:
            tensors |= (update := modules_of(b, modules))
        reply = driver.reload(write_partial(tmp_path / str(number), update), partial=True)
        assert reply.success, reply.message
        cold = Driver(merged, max_running_requests=2, **placement)
        assert before != driver.checksum() == cold.checksum()
        assert driver.signature() == cold.signature()
        versions.add(reply.details["weight_version"])
    assert len(versions) == len(choices) + 1
    assert driver.reload(a).details["weight_version"] in versions


@pytest.mark.parametrize(("family", "nvfp4"), [("qwen2", True), ("qwen3_moe", True), ("qwen3_moe", False)])
def test_any_set_of_modules(tiny, tmp_path, family, nvfp4, placement):
    a = tiny(family, 0, nvfp4)
    b = tiny(family, 1, nvfp4)
    rng = random.Random(0)
    modules = sorted({name.rpartition(".")[0] for name in all_tensors(b)})
    choices = [rng.sample(modules, count) for count in (1, len(modules) // 2)]
    assert_updates_accumulate(a, b, tmp_path, placement, choices)


def test_one_part_of_a_fused_matrix_that_ends_inside_a_tile(tmp_path, placement):
    a = tmp_path / "a"
    b = tmp_path / "b"
    for seed, folder in enumerate((a, b)):
        source = write_model(tmp_path / f"source{seed}", seed=seed, intermediate_size=208)
        round_coarsely(Snapshot("source", source), folder)
    with editing_tensors(b) as tensors:
        tensors[f"{UP}.weight_scale_2"] *= 3  # so that the gate's relative scale must change too
    assert_updates_accumulate(a, b, tmp_path, placement, [[UP]])


def test_a_bias_may_come_without_its_quantized_weight(tiny, tmp_path):
    driver = Driver(tiny("qwen2", nvfp4=True))
    update = {"model.layers.0.self_attn.v_proj.bias": torch.ones(128)}
    before = driver.signature()
    assert driver.reload(write_partial(tmp_path / "bias", update), partial=True).success
    assert driver.signature() != before


REFUSED = {
    "none of its tensors is one of the model's": lambda t: {"transformer.ln_f.weight": t[NORM]},
    "the partial update: none of its": lambda t: {f"{UP}.input_scale": torch.ones(())},
    "model.nrom.weight: not a tensor": lambda t: {NORM: t[NORM], "model.nrom.weight": t[NORM].clone()},
    f"{NORM}: shape [64]": lambda t: {NORM: torch.ones(64)},
    f"{NORM}: holds NaN": lambda t: {NORM: t[NORM] * torch.nan},
    f"{UP}.weight_scale: missing; a quantized module is replaced whole": lambda t: {
        name: t[name] for name in (f"{UP}.weight", f"{UP}.weight_scale_2")
    },
    f"{UP}.weight: stored as F32": lambda t: {f"{UP}.weight": torch.ones(256, 128)},
    "lm_head.weight: differs from the embedding": lambda t: {
        "lm_head.weight": t["model.embed_tokens.weight"],
        NORM: t[NORM],
    },
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_partial_update_changes_nothing(tiny, tmp_path, cause):
    driver = Driver(tiny(nvfp4=True))
    before = (driver.checksum(), dict(driver.engine.info))
    update = REFUSED[cause](all_tensors(tiny(seed=1, nvfp4=True)))
    reply = driver.reload(write_partial(tmp_path / "bad", update), partial=True)
    assert not reply.success and cause in reply.message
    assert (driver.checksum(), driver.engine.info) == before


def test_no_file_is_passed_over(tiny, tmp_path):
    a = tiny("qwen2")
    b = all_tensors(tiny("qwen2", 1))
    one = Driver(a)
    two = Driver(a)
    folder = write_partial(tmp_path / "two", {NORM: b[NORM]})
    save_file({"lm_head.weight": b["lm_head.weight"]}, folder / "model.safetensors")
    assert one.reload(write_partial(tmp_path / "one", all_tensors(folder)), partial=True).success
    assert two.reload(folder, partial=True).success and one.checksum() == two.checksum()
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"x.weight": "some.safetensors"}}')
    assert "some.safetensors, which lacks it" in two.reload(folder, partial=True).message


def test_end_tokens_change_only_with_a_generation_config(tiny, tmp_path):
    driver = Driver(tiny())
    folder = copy_of(tiny(), tmp_path / "b")
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 4294967295]}')
    assert driver.reload(folder, partial=True).success and driver.engine.scheduler.eos_token_ids == (7, 256)
    (folder / "generation_config.json").unlink()
    assert driver.reload(folder, partial=True).success and driver.engine.scheduler.eos_token_ids == (7, 256)


def test_it_must_be_asked_for(tiny, tmp_path):
    driver = Driver(tiny())
    folder = write_partial(tmp_path / "norm", {NORM: torch.ones(128)})
    assert not driver.reload(folder).success and driver.reload(folder, partial=True).success


def test_a_configuration_that_comes_along_must_fit(tiny, tmp_path):
    with editing_json((folder := copy_of(tiny(), tmp_path / "b")) / "config.json") as config:
        config["rms_norm_eps"] = 0.5
    assert Driver(tiny()).reload(folder, partial=True).details["restart_needed"]
