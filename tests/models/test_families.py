"""The engine computes what transformers computes."""

import gc
import json

import pytest
import torch

from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.engine.batch import as_decode_only
from nibbleflow.engine.kv_cache import KV_CACHE_DTYPES
from nibbleflow.engine.runner import ModelRunner
from nibbleflow.errors import UsageError
from nibbleflow.registry.locate import locate
from tests.support.driver import Driver, random_tokens
from tests.support.models import (
    FAMILIES,
    copy_of,
    editing_json,
    editing_tensors,
    reference_logprobs,
    reference_model,
    write_model,
)


def assert_matches_transformers(folder, device, **options):
    assert_driver_matches(Driver(folder, device, chunked_prefill_size=70, **options), folder, device)


def assert_driver_matches(driver, folder, device, model=None, new_tokens=12, bf16_slack=1):
    """Compare chunked prefill, and decoding after a shared prefix, with transformers on the same tokens."""
    model = model or reference_model(folder)
    prefix = random_tokens(90)
    prompts = [prefix + random_tokens(3 + 11 * i, i + 1) for i in range(4)]
    scored = driver.submit(prompts[0], new_tokens, logprobs=True, logprob_start=0)
    outputs = [*driver.generate(prompts[1:], new_tokens, logprobs=True), driver.result(scored)]
    errors = []
    for prompt, output in zip([*prompts[1:], prompts[0]], outputs, strict=True):
        tokens = prompt + output.tokens
        actual = torch.tensor(output.prompt_logprobs + output.logprobs)
        expected = reference_logprobs(model, tokens)[:-1]
        chosen = expected.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
        errors += [actual - chosen[-len(actual) :], (expected.amax(1) - chosen)[-new_tokens:]]
    assert len(outputs[-1].prompt_logprobs) == len(prompts[0]) - 1
    errors = torch.cat(errors).abs()
    if device == "cpu":
        assert errors.max() < 3e-4
    else:  # bf16 may tip a near tie between two experts, which moves that one token further
        assert errors.mean() < 0.015 * bf16_slack and errors.quantile(0.95) < 0.05 * bf16_slack


@pytest.mark.parametrize("nvfp4", [False, True], ids=["16-bit", "nvfp4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(tiny, family, nvfp4, device):
    assert_matches_transformers(tiny(family, nvfp4=nvfp4), device)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_short_prompts_run_as_decoding_rows(tiny, family, device, monkeypatch):
    if device == "cpu":  # only CUDA graphs make the runner do this by itself
        forward = ModelRunner.forward
        monkeypatch.setattr(
            ModelRunner, "forward", lambda self, inputs: forward(self, as_decode_only(inputs))
        )
    assert_matches_transformers(tiny(family, nvfp4=True), device, max_running_requests=80)


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, "factor": 4.0, **parameters}}


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", rope("linear")),
        (
            "llama",
            rope("llama3", original_max_position_embeddings=64, low_freq_factor=1.0, high_freq_factor=4.0),
        ),
        ("qwen3", rope("yarn", original_max_position_embeddings=256)),
        ("llama", {"attention_bias": True, "tie_word_embeddings": False, "dtype": torch.float32}),
        ("llama", {"num_key_value_heads": 4, "dtype": torch.float16, "shard_size": "200KB"}),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0], "num_experts": 5}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 33}),
        ("granitemoehybrid", {"num_local_experts": 4, "position_embedding_type": "nope"}),
        ("glm4_moe", {"norm_topk_prob": False, "n_group": 1, "topk_group": 1, "use_qk_norm": False}),
        ("glm4_moe", rope("yarn", original_max_position_embeddings=256, partial_rotary_factor=0.25)),
    ],
)
def test_variants(tmp_path, family, config, device):
    assert_matches_transformers(write_model(tmp_path, family, **config), device)


def test_rope_scaling_can_be_switched_on_from_outside(tmp_path):
    yarn = rope("yarn", original_max_position_embeddings=256)
    expected = Driver(write_model(tmp_path / "yarn", **yarn)).signature()
    plain = write_model(tmp_path / "plain", rope_parameters={"rope_type": "default", "rope_theta": 5000.0})
    overrides = {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}}
    driver = Driver(plain, model_overrides=overrides)
    assert driver.reload(plain).success and driver.signature() == expected != Driver(plain).signature()


@pytest.mark.parametrize(
    ("family", "cache"),
    [("qwen2", "fp8_e4m3"), ("qwen2", "fp8_e5m2"), ("gemma4_text", "fp8_e4m3"), ("qwen3_5_text", "fp8_e4m3")],
)
def test_an_fp8_cache_is_transformers_with_rounded_keys_and_values(tiny, family, cache, device):
    import transformers

    class Rounding(transformers.DynamicCache):
        def update(self, keys, values, *rest, **more):
            return super().update(
                *(t.to(KV_CACHE_DTYPES[cache]).float() for t in (keys, values)), *rest, **more
            )

    model = reference_model(tiny(family))
    prompt = random_tokens(600)
    driver = Driver(tiny(family), device, kv_cache_dtype=cache, chunked_prefill_size=550)
    (output,) = driver.generate([prompt], 40, logprobs=True, logprob_start=0)
    tokens = torch.tensor([prompt + output.tokens])
    errors = []
    for past in (Rounding(config=model.config), None):
        expected = (
            model(tokens, past_key_values=past).logits[0, :-1].log_softmax(1).gather(1, tokens[0, 1:, None])
        )
        errors.append((torch.tensor(output.prompt_logprobs + output.logprobs) - expected[:, 0]).abs().mean())
    if device == "cuda" and family == "qwen3_5_text":  # few layers have a cache, so bf16 hides its rounding
        assert errors[0] < 0.01
    else:
        assert errors[0] < (0.1 if device == "cpu" else 0.8) * errors[1]


def test_an_fp8_cache_is_refused_for_latent_attention(tiny):
    with pytest.raises(UsageError, match="fp8_e4m3 is not supported for latent attention"):
        Driver(tiny("deepseek_v3"), kv_cache_dtype="fp8_e4m3")


def test_stored_scales_that_an_e4m3_cache_would_need_are_not_ignored(tiny, tmp_path):
    folder = copy_of(tiny(nvfp4=True), tmp_path / "model")
    with editing_tensors(folder) as tensors:
        tensors["model.layers.1.self_attn.k_proj.k_scale"] = torch.tensor(1.5)
    assert "would clip" in Driver(tiny(nvfp4=True), kv_cache_dtype="fp8_e4m3").reload(folder).message


def test_a_config_with_older_field_names(tiny, tmp_path):
    folder = copy_of(tiny("qwen3_moe"), tmp_path / "old")
    with editing_json(folder / "config.json") as config:
        del config["rope_parameters"]
        config.update(rope_theta=777.0, rope_scaling=None, num_experts=config.pop("num_local_experts", 4))
    assert_matches_transformers(folder, "cpu")


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "deepseek_v3", "qwen3_5_text", "gemma4_text"])
def test_fused_projections_keep_their_own_global_scales(tiny, tmp_path, family, device):
    folder = copy_of(tiny(family, nvfp4=True), tmp_path / "unequal")
    factors = {"q_proj": 0.4, "v_proj": 1.7, "gate_proj": 0.3, "up_proj": 3.0}
    factors |= {"q_a_proj": 0.5, "kv_a_proj_with_mqa": 1.6, "in_proj_qkv": 0.6, "in_proj_z": 1.8}
    with editing_tensors(folder) as tensors:
        for name in (name for name in tensors if name.endswith("weight_scale_2")):
            tensors[name] *= factors.get(name.split(".")[-2], 1) * (0.5 if "experts.1.gate" in name else 1)
    assert_matches_transformers(folder, device)


def test_a_fused_matrix_that_is_only_partly_quantized(tiny, tmp_path, device):
    folder = copy_of(tiny("qwen3_moe", nvfp4=True), tmp_path / "mixed")
    plain = tiny("qwen3_moe")
    modules = ["model.layers.0.self_attn.k_proj", "model.layers.1.mlp.experts.2.up_proj"]
    with editing_tensors(folder) as tensors, editing_tensors(copy_of(plain, tmp_path / "plain")) as original:
        for module in modules:
            del tensors[f"{module}.weight_scale"], tensors[f"{module}.weight_scale_2"]
            tensors[f"{module}.weight"] = original[f"{module}.weight"]
    with editing_json(folder / "hf_quant_config.json") as config:
        config["quantization"]["exclude_modules"] += modules
    assert_matches_transformers(folder, device)


@pytest.mark.parametrize(
    "name",
    [
        *("llama/modelopt-w4a16", "llama/llmcompressor", "llama/llmcompressor-a16"),
        *(
            f"{model}/{form}"
            for model in ("llama", "qwen3-moe", "granite-moe")
            for form in ("bf16", "modelopt")
        ),
    ],
)
def test_reference_checkpoints(shared, name):
    folder = shared / "checkpoints" / name
    expected = json.loads((folder.parent / "expected.json").read_text())
    (output,) = Driver(folder).generate([expected["input_ids"]], 0, logprobs=True, logprob_start=0)
    assert output.prompt_logprobs == pytest.approx(expected["logprobs"][folder.name], abs=1e-3)


def test_smollm_greedy_tokens_are_transformers(smollm):
    import transformers

    texts = [
        "The capital of France is",
        "def fibonacci(n):\n",
        "Question: What is 17 + 25?\nAnswer:",
        "Été 2020 — 你好",
    ]
    prompts = [load_tokenizer(smollm).encode(text).ids for text in texts]
    assert prompts == transformers.AutoTokenizer.from_pretrained(smollm)(texts)["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    expected = [
        model.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)[0, len(prompt) :].tolist()
        for prompt in prompts
    ]
    assert [output.tokens for output in Driver(smollm).generate(prompts, 32, ignore_eos=False)] == expected


@pytest.mark.slow
def test_the_published_gpt2_is_transformers():
    import transformers

    folder = locate("openai-community/gpt2").path  # it has no prefix in its names, and stores the mask
    prompt = load_tokenizer(folder).encode("The Eiffel Tower, which stands in").ids
    (output,) = Driver(folder).generate([prompt], 32, logprobs=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    best = reference_logprobs(model, prompt + output.tokens)[len(prompt) - 1 : -1].max(1)
    assert output.tokens == best.indices.tolist()
    assert output.logprobs == pytest.approx(best.values.tolist(), abs=2e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_value_head_beside_the_model_is_ignored(tiny, tmp_path, family):
    with editing_tensors(folder := copy_of(tiny(family), tmp_path / "model")) as tensors:
        tensors |= {"v_head.summary.weight": torch.ones(1, 128), "v_head.summary.bias": torch.ones(1)}
    assert Driver(folder, engine="builtin").checksum() == Driver(tiny(family)).checksum()


def test_gpt2_as_it_is_published(tiny, tmp_path):
    folder = copy_of(tiny("gpt2"), tmp_path / "bare")
    with editing_tensors(folder) as tensors:
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8)
    assert Driver(folder).signature() == Driver(tiny("gpt2")).signature()


@pytest.mark.gpu
def test_smollm_on_a_gpu_is_as_close_to_fp32_as_transformers_is(smollm):
    import transformers

    prompt = load_tokenizer(smollm).encode("The history of the steam engine began when").ids
    (output,) = Driver(smollm, "cuda").generate([prompt], 96, logprobs=True)
    tokens = torch.tensor([prompt + output.tokens], device="cuda")
    by_dtype = {}
    for dtype in (torch.float32, torch.bfloat16):
        model = (
            transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=dtype)
            .cuda()
            .requires_grad_(False)
        )
        logprobs = model(tokens).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)
        by_dtype[dtype] = logprobs.gather(1, tokens[0, len(prompt) :, None])[:, 0].cpu()
    transformers_error = (by_dtype[torch.bfloat16] - by_dtype[torch.float32]).abs().mean()
    assert (torch.tensor(output.logprobs) - by_dtype[torch.float32]).abs().mean() < 1.5 * transformers_error


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM3-3B"])
def test_a_published_model_is_transformers(name):
    import transformers

    folder = locate(name).path
    prompt = load_tokenizer(folder).encode("Question: A farmer has 17 sheep, and buys 25 more. " * 3).ids
    (output,) = Driver(folder, engine="builtin", max_total_tokens=256).generate([prompt], 8, logprobs=True)
    gc.collect()  # two copies of the larger one would not fit in memory
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(
        False
    )
    best = reference_logprobs(model, prompt + output.tokens)[len(prompt) - 1 : -1].max(1)
    assert output.tokens == best.indices.tolist()
    assert output.logprobs == pytest.approx(best.values.tolist(), abs=1e-3)
