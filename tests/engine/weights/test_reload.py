"""A reload gives exactly a cold start's outputs, or changes nothing."""

import json
import shutil

import pytest
import torch

from tests.support.driver import Driver, random_tokens
from tests.support.models import (
    all_tensors,
    copy_of,
    editing_json,
    editing_tensors,
    flip_byte,
    split_across_shards,
)

DOWN = "model.layers.1.mlp.down_proj"


def signatures(driver):
    """At every batch size that has a graph, and at one that is padded up to a graph."""
    return [driver.signature(batch) for batch in [*driver.engine.backend.runner.graph_sizes, 3]]


@pytest.mark.parametrize("nvfp4", [False, True], ids=["16-bit", "nvfp4"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_there_and_back_equals_cold_starts(tiny, family, nvfp4, device):
    a, b = (tiny(family, seed, nvfp4) for seed in (0, 1))
    options = {"max_running_requests": 320, "max_total_tokens": 32768}
    cold_b = Driver(b, device, **options)
    driver = Driver(a, device, **options)
    on_a = signatures(driver)
    on_b = signatures(cold_b)
    backend = driver.engine.backend
    assert on_a != on_b and bool(backend.runner.graph_sizes) == (device == "cuda")
    graphs = dict(backend.runner._graphs)
    address = backend.arena.live.buffer.data_ptr()

    assert driver.reload(b).details["weight_version"] == cold_b.engine.info["weight_version"]
    assert signatures(driver) == on_b
    assert driver.checksum() == cold_b.checksum()
    assert driver.reload(a).success
    assert signatures(driver) == on_a
    assert backend.arena.live.buffer.data_ptr() == address
    assert all(backend.runner._graphs[size] is graph for size, graph in graphs.items())


@pytest.mark.gpu
def test_staging_in_host_memory(tiny):
    a, b = (tiny("qwen3_moe", seed, nvfp4=True) for seed in (0, 1))
    driver = Driver(a, "cuda", staging="host")
    on_a = driver.signature()
    assert driver.reload(b).success and driver.signature() == Driver(b, "cuda").signature()
    assert driver.reload(a).success and driver.signature() == on_a
    assert driver.engine.info["execution"]["staging"] == "host"


def test_a_change_of_one_global_scale_is_a_change(tiny, tmp_path, device):
    b = copy_of(tiny(nvfp4=True), tmp_path / "b")
    with editing_tensors(b) as tensors:
        tensors["model.layers.0.mlp.gate_proj.weight_scale_2"] *= 1.5
    driver = Driver(tiny(nvfp4=True), device)
    on_a = driver.signature()
    assert driver.reload(b).success
    assert on_a != driver.signature() == Driver(b, device).signature()


def tensor_edit(change):
    def edit(folder):
        with editing_tensors(folder) as tensors:
            change(tensors)

    return edit


def json_edit(name, change):
    def edit(folder):
        with editing_json(folder / name) as content:
            change(content)

    return edit


def keep_one(tensors):
    for name in set(tensors) - {"model.norm.weight"}:
        del tensors[name]


def swap_two_tokens(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


BROKEN = {
    "model.norm.weight: shape [64]": tensor_edit(lambda t: t.update({"model.norm.weight": torch.ones(64)})),
    f"{DOWN}.weight_scale: missing": tensor_edit(lambda t: t.pop(f"{DOWN}.weight_scale")),
    "model.embed_tokens.weight: missing": tensor_edit(keep_one),
    f"{DOWN}.pre_quant_scale: not a tensor": tensor_edit(
        lambda t: t.update({f"{DOWN}.pre_quant_scale": torch.ones(256)})
    ),
    f"{DOWN}.weight_scale: holds a block scale that is NaN": tensor_edit(
        lambda t: t[f"{DOWN}.weight_scale"].view(torch.uint8)[5, 3].fill_(0x7F)
    ),
    "q_proj.weight_scale: holds a block scale that is NaN": tensor_edit(
        lambda t: t["model.layers.0.self_attn.q_proj.weight_scale"].view(torch.uint8)[-1, -1].fill_(0xFF)
    ),
    f"{DOWN}.weight_scale_2: is not a finite": tensor_edit(
        lambda t: t[f"{DOWN}.weight_scale_2"].fill_(torch.nan)
    ),
    "model.embed_tokens.weight: holds NaN": tensor_edit(
        lambda t: t["model.embed_tokens.weight"][77, 9].fill_(torch.nan)
    ),
    "lm_head.weight: differs from the embedding": tensor_edit(
        lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"] * 2})
    ),
    "logits that are NaN": tensor_edit(lambda t: t[f"{DOWN}.weight_scale_2"].fill_(3e38)),
    "restart needed: norm_epsilon is 0.01": json_edit("config.json", lambda c: c.update(rms_norm_eps=0.01)),
    "restart needed: rope is": json_edit(
        "config.json", lambda c: c["rope_parameters"].update(rope_theta=5.0)
    ),
    "restart needed: its tokenizer differs": json_edit("tokenizer.json", swap_two_tokens),
    "model.safetensors: empty": lambda folder: (folder / "model.safetensors").write_bytes(b""),
    "no such folder": shutil.rmtree,
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_bad_checkpoint_is_refused_by_name_and_changes_nothing(tiny, tmp_path, cause, device):
    a = copy_of(tiny(nvfp4=True), tmp_path / "a")
    b = tiny(seed=1, nvfp4=True)
    driver = Driver(a, device, max_running_requests=2)
    bad = copy_of(b, tmp_path / "bad")
    shutil.rmtree(a)  # an undo must not need it
    before = (driver.signature(), dict(driver.engine.info))
    BROKEN[cause](bad)
    reply = driver.reload(bad)
    assert not reply.success and cause in reply.message
    assert reply.details["restart_needed"] == cause.startswith("restart")
    assert (driver.signature(), driver.engine.info) == before
    assert driver.reload(b).success and driver.signature() != before[0]


def test_a_source_and_its_nvfp4_form_never_share_an_engine(tiny):
    assert (
        "restart needed: its format is W4A16_NVFP4, not 16-bit"
        in Driver(tiny()).reload(tiny(nvfp4=True)).message
    )


def test_content_is_checked_against_the_manifest(tiny, tmp_path, device):
    b = shutil.copytree(tiny(seed=1, nvfp4=True), tmp_path / "b")
    driver = Driver(tiny(nvfp4=True), device)
    assert (
        driver.reload(b).details["weight_version"]
        == json.loads((b / "nibbleflow.json").read_text())["weight_version"]
    )
    flip_byte(b / "model.safetensors")
    assert "model.safetensors: its content differs" in driver.reload(b).message


def test_a_stored_head_that_equals_the_tied_embedding_is_accepted(tiny, tmp_path, device):
    b = copy_of(tiny(seed=1), tmp_path / "b")
    with editing_tensors(b) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    driver = Driver(tiny(), device)
    assert driver.reload(b).success and driver.signature() == Driver(tiny(seed=1), device).signature()


def test_a_tied_head_follows_the_new_embedding(tiny, device):
    driver = Driver(tiny(), device)
    assert "lm_head.weight" not in all_tensors(tiny(seed=1))
    assert driver.reload(tiny(seed=1)).success
    assert driver.signature() == Driver(tiny(seed=1), device).signature()


def test_fused_parts_may_lie_in_different_shards(tiny, tmp_path, device, monkeypatch):
    monkeypatch.setattr("nibbleflow.engine.weights.plan.UNIT_BYTES", 50_000)
    whole = tiny("qwen3_moe", 1, nvfp4=True)
    split = split_across_shards(whole, tmp_path / "split")
    driver = Driver(tiny("qwen3_moe", nvfp4=True), device)
    assert driver.reload(split).success and driver.signature() == Driver(whole, device).signature()


def test_running_requests_finish_on_their_weights_and_no_cached_token_survives(tiny, device):
    a = tiny()
    b = tiny(seed=1)
    prompt = random_tokens(50)
    (on_a,) = Driver(a, device).generate([prompt], 300)
    (on_b,) = Driver(b, device).generate([prompt], 5)
    driver = Driver(a, device)
    running = driver.submit(prompt, 300)
    driver.engine.step()
    reload = driver.command("reload", model_path=str(b), weight_version="second")
    driver.await_preparation()
    held = driver.submit(prompt, 5)
    assert driver.reply(reload).success
    assert driver.outputs[running].tokens == on_a.tokens
    assert driver.outputs[running].finished.weight_version == on_a.finished.weight_version
    output = driver.result(held)
    assert (output.tokens, output.finished.weight_version, output.finished.cached_tokens) == (
        on_b.tokens,
        "second",
        0,
    )
