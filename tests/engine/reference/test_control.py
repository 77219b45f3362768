"""Which engine is chosen, what the reference engine refuses, and how it reloads."""

import gc
import weakref

import httpx
import pytest
import torch

from nibbleflow.checkpoint.manifest import read_manifest
from nibbleflow.client.launch import EngineProcess
from nibbleflow.engine import choice
from nibbleflow.engine.execution import describe_execution
from nibbleflow.errors import NibbleflowError, UnsupportedError
from tests.support.architectures import dequantized_model
from tests.support.driver import Driver, random_tokens
from tests.support.engine import generate
from tests.support.models import copy_of, editing_json, editing_tensors, flip_byte


def test_auto_takes_the_built_in_engine_where_it_can(tiny, exported):
    builtin = Driver(tiny()).engine.info
    reference = Driver(exported("gpt_oss")[0]).engine.info
    assert (builtin["engine"], reference["engine"]) == ("builtin", "reference")
    assert builtin.keys() == reference.keys() and builtin["execution"].keys() < reference["execution"].keys()
    assert describe_execution(builtin) == "cpu; weights: fp32; products: torch; attention: torch"
    assert describe_execution(reference).startswith(
        "reference engine; cpu; weights: NVFP4, dequantized to fp32"
    )


def test_a_card_that_the_kernels_lack_gets_the_reference_engine_and_not_the_cpu(tiny, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "T4")
    monkeypatch.setattr("nibbleflow.engine.backends.device.find_spec", lambda name: True)
    monkeypatch.setattr(
        "nibbleflow.engine.reference.engine.ReferenceEngine", lambda _, options, *rest: options.device
    )
    assert Driver(tiny(), "auto").engine == "cuda"
    with pytest.raises(
        UnsupportedError, match=r"--device cpu: the kernels are for Ampere and later, and this is T4"
    ):
        Driver(tiny(), "auto", engine="builtin")
    assert isinstance(Driver(tiny(), "cpu").engine, choice.BuiltinEngine)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"engine": "builtin"}, "--engine reference"),
        ({"tp_size": 2}, "does not support --tp 2"),
        ({"kv_cache_dtype": "fp8_e4m3"}, "does not support --kv-cache-dtype fp8_e4m3"),
        ({"emulate_w4a4": True}, "needs NVFP4 with activation scales"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(exported, options, cause):
    with pytest.raises(UnsupportedError, match=cause):
        Driver(exported("gpt_oss")[1], **options)


def test_a_reload_equals_a_cold_start_and_frees_the_old_model(exported, device):
    export, source = exported("gpt_oss")
    driver = Driver(source, device)
    prompts = [random_tokens(30) + random_tokens(4, seed) for seed in (1, 2)]
    driver.generate(prompts, 1)
    old_version = driver.engine.info["weight_version"]
    old_weight = weakref.ref(next(driver.engine._weights.live.model.module.parameters()))
    old_checksum = driver.checksum()
    running = driver.begin(prompts[0], 30)
    gc.freeze()  # as the worker does, so that a cycle would never be collected
    try:
        reply = driver.reload(export)
        assert reply.success and old_weight() is None
    finally:
        gc.unfreeze()
    assert driver.result(running).finished.weight_version == old_version
    assert reply.details["weight_version"] == read_manifest(export).weight_version != old_version
    assert driver.engine.info["quantization"] == "NVFP4"
    cold = Driver(export, device)
    assert driver.checksum() == cold.checksum() != old_checksum
    warm_outputs, cold_outputs = (engine.generate(prompts, 4, logprobs=True) for engine in (driver, cold))
    assert [output.logprobs for output in warm_outputs] == [output.logprobs for output in cold_outputs]


def test_a_failed_reload_changes_nothing(exported, tmp_path):
    export, source = exported("gpt_oss")
    driver = Driver(export)
    before = driver.signature(), driver.checksum(), driver.engine.info

    def refused(folder, cause, restart_needed, **arguments):
        reply = driver.reload(folder, **arguments)
        assert not reply.success and cause in reply.message
        assert reply.details["restart_needed"] == restart_needed

    flipped = copy_of(export, tmp_path / "flipped")
    (flipped / "nibbleflow.json").write_bytes((export / "nibbleflow.json").read_bytes())
    flip_byte(flipped / "model.safetensors")
    refused(flipped, "differs from the hash", False)
    with editing_tensors(copy_of(source, tmp_path / "overflows")) as tensors:
        tensors["model.norm.weight"].fill_(3e38)
    refused(tmp_path / "overflows", "logits that are NaN or infinite", False)
    with editing_json(copy_of(source, tmp_path / "window") / "config.json") as config:
        config["sliding_window"] = 9
    refused(tmp_path / "window", "sliding_window is 9, not 8", True)
    with editing_json(copy_of(source, tmp_path / "tokenizer") / "tokenizer.json") as tokenizer:
        tokenizer["normalizer"] = {"type": "Lowercase"}
    refused(tmp_path / "tokenizer", "its tokenizer differs", True)
    refused(exported("deepseek_v3")[0], "it is DeepseekV3ForCausalLM", True)
    refused(source, "does not support partial updates", False, partial=True)
    assert (driver.signature(), driver.checksum(), driver.engine.info) == before


def test_the_built_in_engine_needs_a_restart_for_another_engines_model(tiny, exported):
    assert Driver(tiny()).reload(exported("gpt_oss")[0]).details["restart_needed"]


def test_an_abort_leaves_the_rest_of_a_cohort_alone(exported):
    driver = Driver(exported("nemotron_h")[0])
    prompts = [random_tokens(40) + random_tokens(5, seed) for seed in range(1, 4)]
    expected = [output.tokens for output in driver.generate(prompts, 8)]
    assert driver.call("flush").success
    first, second, third = (driver.submit(prompt, 8) for prompt in prompts)
    driver.engine.step()  # only the shared prefix
    driver.engine.scheduler.abort([first])
    driver.run_until(lambda: driver.outputs[second].tokens)
    driver.engine.scheduler.abort([second])
    assert driver.result(third).tokens == expected[2] and driver.engine.load.cache_usage == 0


def test_a_server_answers_for_a_family_that_is_not_built_in(exported):
    export, source = exported("gpt_oss")
    flags = ["--quantization=modelopt_fp4", '--json-model-override-args={"max_position_embeddings": 200}']
    with (
        EngineProcess(export, "cpu", flags) as engine,
        httpx.Client(base_url=engine.url, trust_env=False) as http,
    ):
        info = engine.wait_until_ready().model_info()
        assert (info["engine"], info["context_length"]) == ("reference", 200)
        assert info["weight_version"] == read_manifest(export).weight_version
        prompt = random_tokens(30)
        reply = generate(
            http, {"max_new_tokens": 5}, input_ids=prompt, return_logprob=True, top_logprobs_num=2
        )
        logits = dequantized_model(export, source)(torch.tensor([prompt + reply["output_ids"]])).logits[
            0, 29:-1
        ]
        served = [[entry[0] for entry in top] for top in reply["meta_info"]["output_top_logprobs"]]
        assert torch.allclose(torch.tensor(served), logits.log_softmax(dim=1).topk(2).values, atol=1e-3)
        chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3, "ignore_eos": True}
        assert http.post("/v1/chat/completions", json=chat).json()["usage"]["completion_tokens"] == 3
        with pytest.raises(NibbleflowError, match="takes no pushes"):
            engine.client.push({"a": torch.zeros(1)}, "pushed")
        assert "Only the built-in engine" in http.post("/begin_weight_update").json()["message"]
        engine.client.reload(source, "16-bit")
        assert generate(http, {"max_new_tokens": 1}, text="a")["meta_info"]["weight_version"] == "16-bit"
