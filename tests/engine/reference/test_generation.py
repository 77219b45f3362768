"""The reference engine computes what transformers' plain forward pass does, however requests are mixed."""

import pytest
import torch

from nibbleflow.engine.reference import scheduler
from nibbleflow.engine.reference.model import ReferenceModel
from nibbleflow.engine.reference.self_test import UNCACHED, find_abilities
from tests.engine.test_w4a4 import calibrated, round_with_modelopt
from tests.support.architectures import ARCHITECTURES, dequantized_model, load_plain, write_architecture
from tests.support.driver import Driver, random_tokens
from tests.support.models import all_tensors

QUICK = ("deepseek_v3", "qwen3_5_moe", "gemma4_text", "gpt_oss", "nemotron_h")
LONGROPE = {
    "original_max_position_embeddings": 48,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16},
}


def plain_logprobs(model, tokens):
    """Return the log-probability of each token but the first."""
    ids = torch.tensor([tokens])
    logits = model(input_ids=ids, use_cache=False).logits[0, :-1]
    return logits.log_softmax(dim=1).gather(1, ids[0, 1:, None])[:, 0]


def mixed_batch(driver):
    """Run prompts that share a prefix, end at different times, or are scored."""
    prefix = random_tokens(30)
    prompts = [prefix + random_tokens(3 + 3 * index, index + 1) for index in range(4)]
    requests = [
        driver.submit(prompt, 3 + 4 * index, logprobs=True, temperature=1.0, seed=index)
        for index, prompt in enumerate(prompts)
    ]
    driver.engine.step()
    for length, new_tokens in ((1, 4), (9, 0), (14, 2), (90, 1), (100, 3)):
        prompts.append(random_tokens(length, length))
        requests.append(driver.submit(prompts[-1], new_tokens, logprobs=True, logprob_start=0))
    results = [(prompt, driver.result(request)) for prompt, request in zip(prompts, requests, strict=True)]
    prompts = [prefix + random_tokens(length, length) for length in (5, 8)]
    return results + list(zip(prompts, driver.generate(prompts, 3, logprobs=True), strict=True))


def errors_of(model, results):
    errors = []
    for prompt, output in results:
        served = torch.tensor(output.prompt_logprobs + output.logprobs)
        assert len(output.logprobs) == len(output.tokens) or not output.tokens
        assert len(output.prompt_logprobs) in (0, len(prompt) - 1)
        if not output.tokens:
            served = served[: len(prompt) - 1]
        errors.append(served - plain_logprobs(model, prompt + output.tokens)[-len(served) :])
    return torch.cat(errors).abs()


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in ARCHITECTURES],
)
def test_an_export_is_served_as_an_independent_dequantization(exported, model_type, device):
    export, source = exported(model_type)
    driver = Driver(export, device, engine="reference", chunked_prefill_size=64)
    results = mixed_batch(driver)
    errors = errors_of(dequantized_model(export, source), results)
    assert errors.max() < 1e-3 if device == "cpu" else errors.mean() < 0.05
    assert driver.engine.info["execution"]["batching"] == "cohorts in lockstep"
    assert results[-1][1].finished.cached_tokens == 30


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        (
            "gemma4_text",
            {
                "num_hidden_layers": 4,
                "num_kv_shared_layers": 2,
                "layer_types": ["sliding_attention", "full_attention"] * 2,
            },
        ),
        ("gemma2", {"head_dim": 32, "sliding_window": 8, "attn_logit_softcapping": 0.5}),
        ("mamba2", {"num_heads": 8, "head_dim": 32, "n_groups": 2, "state_size": 16, "chunk_size": 16}),
    ],
    ids=["shared-kv", "softcap", "no-attention"],
)
def test_other_kinds_of_cache(tmp_path, model_type, changes):
    folder = write_architecture(tmp_path, model_type, **changes)
    model = load_plain(folder, all_tensors(folder))
    model.set_attn_implementation("eager")
    assert errors_of(model, mixed_batch(Driver(folder))).max() < 1e-3


def test_longrope_turns_all_tokens_anew_beyond_its_original_length(tmp_path):
    folder = write_architecture(tmp_path, "phi3", **LONGROPE)
    model = load_plain(folder, all_tensors(folder))
    prompts = [random_tokens(length) for length in (42, 45, 52, 55)]
    outputs = Driver(folder, chunked_prefill_size=16).generate(prompts, 9, logprobs=True)
    for prompt, output in zip(prompts, outputs, strict=True):
        for index, (token, logprob) in enumerate(zip(output.tokens, output.logprobs, strict=True)):
            logits = model(torch.tensor([prompt + output.tokens[:index]])).logits[0, -1]
            assert logprob == pytest.approx(logits.log_softmax(dim=0)[token].item(), abs=1e-3)


@pytest.mark.parametrize(
    ("is_broken", "batching"),
    [
        (lambda rows, width: width > 1, "cohorts in lockstep, with whole prompts"),
        (lambda rows, width: rows > 1, "one request at a time"),
        (lambda rows, width: True, "one request at a time, without a cache"),
    ],
    ids=["chunks", "batches", "cache"],
)
def test_the_self_test_steps_down_from_what_a_family_gets_wrong(
    exported, monkeypatch, caplog, is_broken, batching
):
    export, source = exported("deepseek_v3")

    def hook(module, args, kwargs):
        if "position_ids" in kwargs and is_broken(*kwargs["input_ids"].shape):
            kwargs["position_ids"] = kwargs["position_ids"] + 3

    def build(self, module, device, build=ReferenceModel.__init__):
        module.register_forward_pre_hook(hook, with_kwargs=True)
        build(self, module, device)

    monkeypatch.setattr(ReferenceModel, "__init__", build)
    driver = Driver(export, engine="reference")
    assert driver.engine.info["execution"]["batching"] == batching and "rules out" in caplog.text
    assert errors_of(dequantized_model(export, source), mixed_batch(driver)).max() < 1e-3


def test_in_bf16_the_self_test_still_sees_a_small_error(exported, monkeypatch):
    monkeypatch.setattr("nibbleflow.engine.reference.engine._prepare_device", lambda _: torch.bfloat16)
    export, source = exported("nemotron_h")
    driver = Driver(export)
    assert driver.engine.info["execution"]["batching"] == "cohorts in lockstep"
    assert errors_of(dequantized_model(export, source), mixed_batch(driver)).mean() < 0.05
    model = driver.engine._weights.live.model

    def hook(module, args, kwargs, output):
        if "position_ids" in kwargs:
            output.logits *= 1.002

    model.module.register_forward_hook(hook, with_kwargs=True)
    assert find_abilities(model, may_batch=True) == UNCACHED and model.module.dtype == torch.bfloat16


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0.8, "seed": 3, "top_k": 20, "top_p": 0.9, "min_p": 0.02},
        {"penalties": (0.5, 0.3, 1.2), "biased_token_ids": [7], "biases": [3.0]},
        {
            "ignore_eos": False,
            "stop_token_ids": [7],
            "biased_token_ids": [7],
            "biases": [50.0],
            "min_new_tokens": 4,
        },
    ],
)
def test_it_samples_as_the_built_in_engine_does(tiny, sampling):
    prompts = [random_tokens(length, length) for length in (5, 9, 40)]
    builtin, reference = (
        [
            (output.tokens, output.finished.reason)
            for output in Driver(tiny(), engine=name).generate(prompts, 12, **sampling)
        ]
        for name in ("builtin", "reference")
    )
    assert builtin == reference


def test_cohorts_stay_within_their_memory_and_are_formed_again_as_they_grow(exported, monkeypatch):
    export, source = exported("gpt_oss")
    monkeypatch.setattr(scheduler, "MIN_RESERVED_TOKENS", 4)
    driver = Driver(export, max_total_tokens=300)
    sizes = []
    driver.engine._weights.live.model.module.register_forward_pre_hook(
        lambda _, args, kwargs: sizes.append(len(kwargs["input_ids"])), with_kwargs=True
    )
    prompts = [random_tokens(8, seed) for seed in range(7)]
    outputs = driver.generate(prompts, 20, logprobs=True, logprob_start=0)
    assert 1 < max(sizes) <= 3 and driver.engine.scheduler.num_preemptions
    assert errors_of(dequantized_model(export, source), zip(prompts, outputs, strict=True)).max() < 1e-3


def test_running_out_of_memory_fails_only_a_request_that_cannot_fit_alone(exported):
    export, source = exported("gpt_oss")
    driver = Driver(export)

    def hook(module, args, kwargs):
        if len(kwargs["input_ids"]) > 2 or kwargs["input_ids"].shape[1] > 100:
            raise torch.OutOfMemoryError

    driver.engine._weights.live.model.module.register_forward_pre_hook(hook, with_kwargs=True)
    prompts = [random_tokens(10, seed) for seed in range(6)]
    *outputs, too_long = driver.generate([*prompts, random_tokens(200)], 4, logprobs=True, logprob_start=0)
    assert too_long.finished.reason == "out_of_memory" and all(len(output.tokens) == 4 for output in outputs)
    assert errors_of(dequantized_model(export, source), zip(prompts, outputs, strict=True)).max() < 1e-3


def test_deterministic_output_is_the_same_bits_in_company_and_after_a_retraction(exported, device):
    export, _ = exported("qwen3_5_moe")
    driver = Driver(export, device, engine="reference", deterministic=True, chunked_prefill_size=16)
    prompt = random_tokens(40)
    sampling = {"logprobs": True, "temperature": 1.0, "seed": 5}
    (alone,) = driver.generate([prompt], 8, **sampling)
    request = driver.begin(prompt, 8, **sampling)
    driver.submit(prompt[:35], 8)
    driver.call("pause", mode="retract")
    driver.call("continue")
    output = driver.result(request)
    assert (output.tokens, output.logprobs) == (alone.tokens, alone.logprobs)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt2"])
def test_w4a4_is_the_built_in_engines(tiny, tmp_path, family):
    folder = calibrated(tiny(family), tmp_path / "out")

    def scores(**options):
        (output,) = Driver(folder, **options).generate(
            [random_tokens(100)], 1, logprobs=True, logprob_start=0
        )
        return torch.tensor(output.prompt_logprobs)

    expected = scores(engine="builtin", emulate_w4a4=True)
    shift = (expected - scores(engine="builtin")).abs().median()
    assert (scores(engine="reference", emulate_w4a4=True) - expected).abs().median() < 0.01 * shift


@pytest.mark.parametrize(
    "model_type", ["gpt_oss", "nemotron_h", pytest.param("llama4_text", marks=pytest.mark.slow)]
)
def test_w4a4_reaches_every_kind_of_stacked_experts(exported, monkeypatch, model_type):
    export, _ = exported(model_type)
    driver = Driver(export, emulate_w4a4=True)
    used = set()

    def record(inputs, scale):
        used.add(scale.item())
        return round_with_modelopt(inputs, scale)

    monkeypatch.setattr("nibbleflow.engine.reference.w4a4.round_inputs", record)
    driver.generate([random_tokens(20)], 2)
    assert used == {
        scale.item() for name, scale in all_tensors(export).items() if name.endswith("input_scale")
    }
