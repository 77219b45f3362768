"""The text model inside a multimodal wrapper is served as transformers computes it, without the towers."""

from functools import cache

import pytest
import torch
import transformers

from nibbleflow.checkpoint.verify import verify
from nibbleflow.errors import CheckpointError, UnsupportedError
from tests.models.test_families import assert_driver_matches
from tests.models.test_features import assert_transformers_names_are_read
from tests.quantize.test_streaming import MODELOPT, quantize
from tests.support.adapters import load
from tests.support.architectures import QWEN_VISION, SIGLIP, dequantized_model, write_architecture
from tests.support.driver import Driver
from tests.support.models import (
    END,
    FAMILIES,
    GATED_SHARED_EXPERT,
    SHAPE,
    all_tensors,
    copy_of,
    editing_json,
    editing_tensors,
    quantized_offline,
    write_tokenizer,
)

TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS = {
    "gemma3": FAMILIES["gemma3_text"] | {"final_logit_softcapping": None, "vision_config": SIGLIP},
    "gemma4": FAMILIES["gemma4_text"]
    | {"pad_token_id": END + 1}
    | {"vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}},
    "qwen3_5": FAMILIES["qwen3_5_text"] | {"vision_config": QWEN_VISION},
    "qwen3_5_moe": FAMILIES["qwen3_5_text"] | GATED_SHARED_EXPERT | {"vision_config": QWEN_VISION},
    "kimi_k25": FAMILIES["deepseek_v3"]
    | {"vision_config": TOWER | {"pos_emb_height": 4, "pos_emb_width": 4}},
}
# In bf16, transformers itself is 0.035 from its fp32 on this Gemma 4, and 0.006 on the Gemma 3.
BF16_SLACK = {"gemma4": 2}
EACH_WRAPPER = pytest.mark.parametrize("model_type", WRAPPERS)


@pytest.fixture(scope="module")
def wrapper(tmp_path_factory):
    @cache
    def build(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        write_architecture(folder, model_type, **SHAPE | WRAPPERS[model_type])
        with editing_tensors(folder) as tensors:  # Kimi is published with other names than it is saved with
            for name in list(tensors):
                tensors[name.replace("model.model.blocks", "model.model.layers")] = tensors.pop(name)
        return folder

    return build


@EACH_WRAPPER
def test_it_is_transformers(wrapper, model_type, device):
    folder = wrapper(model_type)
    driver = Driver(folder, device, engine="builtin", chunked_prefill_size=70)
    model = load(folder).requires_grad_(False)
    assert_driver_matches(driver, folder, device, model, bf16_slack=BF16_SLACK.get(model_type, 1))


@EACH_WRAPPER
def test_an_export_is_transformers_and_equals_online_quantization(wrapper, tmp_path, model_type, device):
    source = wrapper(model_type)
    excludes = ("*.layers.1.self_attn.o_proj",)
    export = quantized_offline(source, tmp_path / "export", exclude=excludes)
    driver = Driver(export, device, engine="builtin", chunked_prefill_size=70)
    model = dequantized_model(export, source)
    assert_driver_matches(driver, export, device, model, bf16_slack=BF16_SLACK.get(model_type, 1))
    assert Driver(source, device, quantizes_online=True, exclude=excludes).checksum() == driver.checksum()


@EACH_WRAPPER
def test_the_names_of_transformers_model_are_read_in_a_push_and_on_disk(wrapper, tmp_path, model_type):
    assert_transformers_names_are_read(wrapper(model_type), tmp_path)


@EACH_WRAPPER
def test_only_verify_needs_the_towers(wrapper, tmp_path, model_type):
    with editing_tensors(copy_of(wrapper(model_type), tmp_path / "model")) as tensors:
        del tensors[max(name for name in tensors if "vis" in name)]
    with pytest.raises(CheckpointError, match=r"vis.*missing"):
        verify(tmp_path / "model")
    assert Driver(tmp_path / "model").signature() == Driver(wrapper(model_type)).signature()


def test_kimi_as_transformers_saves_it(wrapper, tmp_path):
    saved = write_architecture(tmp_path / "saved", "kimi_k25", **SHAPE | WRAPPERS["kimi_k25"])
    assert Driver(saved, engine="builtin").checksum() == Driver(wrapper("kimi_k25")).checksum()
    assert_its_export_is_built_in(saved, tmp_path / "export")


def test_a_text_model_that_was_taken_out_of_its_wrapper_and_saved(wrapper, tmp_path):
    saved = tmp_path / "saved"
    transformers.AutoModelForCausalLM.from_pretrained(wrapper("qwen3_5_moe")).save_pretrained(saved)
    write_tokenizer(saved)
    assert_its_export_is_built_in(saved, tmp_path / "export")


def assert_its_export_is_built_in(source, export):
    quantized_offline(source, export, exclude=("*.1.self_attn.o_proj",))
    assert_driver_matches(Driver(export, engine="builtin"), export, "cpu", dequantized_model(export, source))


def test_modelopt_leaves_kimis_projector_alone(wrapper, tmp_path):
    quantize(wrapper("kimi_k25"), tmp_path / "export", MODELOPT)
    packed = [
        name for name, tensor in all_tensors(tmp_path / "export").items() if tensor.dtype == torch.uint8
    ]
    assert packed and all("language_model" in name for name in packed)


def test_a_logit_cap_that_transformers_ignores_goes_to_the_reference_engine(wrapper, tmp_path):
    folder = copy_of(wrapper("gemma3"), tmp_path / "model")
    with editing_json(folder / "config.json") as config:
        config["text_config"]["final_logit_softcapping"] = 4.0
    with pytest.raises(UnsupportedError, match=r"final_logit_softcapping.*--engine reference"):
        Driver(folder, engine="builtin")
