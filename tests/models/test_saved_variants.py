"""Folders that people edited or saved in unusual ways read as transformers reads them, or are left to it."""

import pytest
import torch
import transformers

from nibbleflow.checkpoint.doubts import checkpoint_warnings
from nibbleflow.checkpoint.verify import verify
from nibbleflow.errors import NotBuiltInError
from nibbleflow.models.families import read_architecture
from tests.models.test_families import assert_driver_matches
from tests.support.driver import Driver
from tests.support.models import copy_of, editing_json, editing_tensors, reference_model, write_model

ENGINES = ["builtin", "reference"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
THETA = {"rope_type": "default", "rope_theta": 5000.0}


def edited(source, out, **changes):
    with editing_json(copy_of(source, out) / "config.json") as config:
        config |= changes
    return out


def assert_matches(folder, engine, model):
    """Compare one prompt with transformers. The reference engine's batches have their own tests."""
    tokens = list(range(3, 200, 2))
    (output,) = Driver(folder, engine=engine).generate([tokens], 1, logprobs=True, logprob_start=0)
    expected = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
    assert output.prompt_logprobs == pytest.approx(expected.tolist(), abs=3e-4)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_mistral_with_layer_types_slides_only_in_those_layers(tiny, tmp_path, engine):
    folder = edited(tiny("mistral"), tmp_path / "model", layer_types=["full_attention", "sliding_attention"])
    model = reference_model(folder)
    assert isinstance(model, transformers.MinistralForCausalLM)
    assert_matches(folder, engine, model)


@pytest.mark.parametrize("engine", ENGINES)
def test_rope_scaling_beside_rope_parameters_keeps_theta_and_is_warned_of(tiny, tmp_path, engine):
    meant = edited(tiny("smollm3"), tmp_path / "meant", rope_parameters=THETA | YARN)
    folder = edited(tiny("smollm3"), tmp_path / "added", rope_parameters=THETA, rope_scaling=YARN)
    assert_matches(folder, engine, reference_model(meant))
    assert any("keeps its rope_theta of 5000.0" in each for each in checkpoint_warnings(verify(folder)))
    assert not any("rope" in each for each in checkpoint_warnings(verify(meant)))


@pytest.mark.parametrize(
    "ropes",
    [
        THETA,
        {"full_attention": THETA, "sliding_attention": THETA, "rope_type": "default", "rope_theta": None},
    ],
    ids=["flat", "mixed"],
)
def test_plain_keys_among_gemmas_rope_parameters(tiny, tmp_path, ropes):
    folder = edited(tiny("gemma3_text"), tmp_path / "model", rope_parameters=ropes)
    assert_matches(folder, "builtin", reference_model(folder))


def test_deepseek_v2_with_one_expert_in_each_group(tmp_path, device):
    folder = write_model(tmp_path, "deepseek_v2", n_group=8, topk_group=4)
    assert_driver_matches(Driver(folder, device, chunked_prefill_size=70), folder, device)


def test_a_tower_that_was_left_beside_qwens_text_model_is_ignored(tiny, tmp_path):
    with editing_tensors(folder := copy_of(tiny("qwen3_5_text"), tmp_path / "model")) as tensors:
        tensors["model.visual.blocks.0.norm1.weight"] = torch.ones(32)
    assert Driver(folder, engine="builtin").checksum() == Driver(tiny("qwen3_5_text")).checksum()


@pytest.mark.parametrize(("model_type", "depth"), [("glm4_moe", 46), ("deepseek_v3", 61)])
def test_a_published_mtp_layer_is_ignored_although_it_is_not_declared(model_type, depth):
    config = {"model_type": model_type, "head_dim": 128, "num_nextn_predict_layers": 0}
    assert list(read_architecture(config | {"num_hidden_layers": depth}).names.extra_layers) == [depth]
    assert not read_architecture(config | {"num_hidden_layers": depth - 1}).names.extra_layers


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "phi3", "is_causal": False}, "is_causal"),
        ({"model_type": "gemma3", "text_config": {"is_causal": False}}, "is_causal"),
        ({"model_type": "gemma3_text", "rope_scaling": {"type": "linear", "factor": 8.0}}, "rope_type"),
        ({"model_type": "gemma4_text", "rope_scaling": {"full_attention": THETA}}, "rope_scaling"),
        ({"model_type": "kimi_k25", "text_config": {"model_type": "deepseek_v2"}}, "of type 'deepseek_v2'"),
    ],
)
def test_what_it_would_compute_otherwise_is_left_to_the_reference_engine(config, cause):
    with pytest.raises(NotBuiltInError, match=cause):
        read_architecture(config)
