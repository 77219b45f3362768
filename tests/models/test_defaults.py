"""The built-in families read config.json as transformers does, however little it says."""

import copy

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from nibbleflow.checkpoint.verify import verify
from nibbleflow.engine.layers.rotary import cos_sin_cache
from nibbleflow.models.families import known_families, read_architecture
from tests.support.models import copy_of, editing_json


def filled_in(config):
    """Return the configuration as transformers would save it, with all its defaults."""
    return transformers.AutoConfig.for_model(**copy.deepcopy(config)).to_dict()


# Without these, the defaults make no model that can be built in.
NEEDED = {
    "glm4_moe": {"head_dim": 128},
    "granitemoehybrid": {"layer_types": ["attention"] * 32},
    "gemma4_text": {"hidden_size_per_layer_input": 0},
    "gemma4": {"text_config": {"hidden_size_per_layer_input": 0}},
    "deepseek_v2": {"num_experts_per_tok": 6},
}


@pytest.mark.parametrize("model_type", sorted(known_families().keys() - {"bailing_moe", "kimi_k2"}))
def test_every_key_has_transformers_default(model_type):
    bare = {"model_type": model_type} | NEEDED.get(model_type, {})
    assert read_architecture(bare) == read_architecture(filled_in(bare))


def test_gpt2_takes_the_usual_names_of_its_sizes():
    config = {"model_type": "gpt2", "hidden_size": 96, "num_hidden_layers": 3, "num_attention_heads": 2}
    config["max_position_embeddings"] = 77
    assert read_architecture(config) == read_architecture(filled_in(config))


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_scaling": {"rope_type": "yarn", "factor": None, "original_max_position_embeddings": 256}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}, "original_max_position_embeddings": 512},
    ],
)
def test_yarn_has_transformers_frequencies(settings):
    config = {"model_type": "qwen2", "max_position_embeddings": 1024, **settings}
    inv_freq, mscale = ROPE_INIT_FUNCTIONS["yarn"](transformers.AutoConfig.for_model(**copy.deepcopy(config)))
    angles = torch.arange(300)[:, None] * inv_freq
    expected = torch.cat([angles.cos(), angles.sin()], dim=1) * mscale
    attention = read_architecture(config).layers[0].mixer
    torch.testing.assert_close(cos_sin_cache(attention, 1024, 300), expected, atol=1e-4, rtol=0)


def test_a_scaled_rope_without_its_factor_is_refused():
    with pytest.raises(ValueError, match="needs a factor"):
        read_architecture({"model_type": "llama", "rope_scaling": {"rope_type": "linear"}})


@pytest.mark.parametrize(
    ("model_type", "settings", "slides"),
    [
        ("qwen2", {"max_window_layers": 32}, False),
        ("qwen2", {"max_window_layers": 31}, True),
        ("qwen2", {"sliding_window": None}, False),
        ("qwen3", {"sliding_window": 32_768}, False),
        ("qwen3", {"layer_types": ["full_attention"] * 32}, False),
        ("qwen3", {"max_window_layers": 32, "layer_types": ["sliding_attention"] * 32}, True),
        ("qwen3_moe", {"max_window_layers": 99}, True),
        ("llama", {"sliding_window": 8}, False),
    ],
)
def test_a_window_counts_only_if_a_layer_slides(model_type, settings, slides):
    config = {"model_type": model_type, "use_sliding_window": True, **settings}
    assert (read_architecture(config).layers[-1].mixer.window == 4096) == slides


def test_what_transformers_reads_past_is_no_fault(tiny, tmp_path):
    folder = copy_of(tiny("mistral"), tmp_path / "model")
    with editing_json(folder / "config.json") as config:
        config |= {"time_step_limit": [0, float("inf")], "attention_bias": True, "mlp_bias": True}
    with editing_json(folder / "tokenizer_config.json") as config:
        config["model_max_length"] = float("inf")
    assert verify(folder).description == verify(tiny("mistral")).description
