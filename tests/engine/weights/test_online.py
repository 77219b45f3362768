"""--quantization nvfp4_online: 16-bit folders must give the weights of the offline quantization."""

import pytest
import torch
from safetensors.torch import save_file

from nibbleflow import EngineClient
from nibbleflow.errors import UnsupportedError, UsageError
from nibbleflow.registry.locate import locate
from tests.support.adapters import write_adapter
from tests.support.driver import Driver
from tests.support.models import (
    all_tensors,
    as_awq,
    copy_of,
    editing_tensors,
    quantized_offline,
    write_model,
)

LAYER = "model.layers.0"


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "qwen3_moe", "granitemoe"])
def test_a_start_and_a_reload_equal_a_start_on_the_offline_quantization(tiny, offline, family, placement):
    cold = [Driver(offline(family, seed), **placement) for seed in (0, 1)]
    driver = Driver(tiny(family, 0), quantizes_online=True, **placement)
    assert driver.checksum() == cold[0].checksum()
    reply = driver.reload(tiny(family, 1))
    assert (driver.checksum(), driver.signature()) == (cold[1].checksum(), cold[1].signature())
    assert reply.details["weight_version"] != reply.details["weight_hash"]  # which names the 16-bit model
    assert driver.reload(offline(family, 0)).success
    assert driver.checksum() == cold[0].checksum()


def test_exclusions_and_odd_widths_stay_in_16_bits_as_they_do_offline(tmp_path, device):
    shape = {"mlp_only_layers": [2], "num_hidden_layers": 3, "intermediate_size": 136}
    source = write_model(tmp_path / "source", "qwen3_moe", dtype=torch.float32, **shape)
    exclude = [f"{LAYER}.self_attn.k_proj", r"re:.*layers\.1\.mlp\.experts\.2\.down_proj"]
    cold = Driver(quantized_offline(source, tmp_path / "out", exclude=tuple(exclude)), device)
    assert Driver(source, device, quantizes_online=True, exclude=exclude).checksum() == cold.checksum()
    assert Driver(source, device, quantizes_online=True).checksum() != cold.checksum()


def test_an_engine_that_started_on_nvfp4_takes_16_bits_only_with_the_flag(tiny, offline):
    reply = Driver(offline("qwen2", 0)).reload(tiny("qwen2", 1))
    assert reply.details["restart_needed"] and "--quantization nvfp4_online" in reply.message
    driver = Driver(offline("qwen2", 0), quantizes_online=True)
    assert driver.reload(tiny("qwen2", 1)).success
    assert driver.checksum() == Driver(offline("qwen2", 1)).checksum()


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_value_that_rounding_would_hide_is_refused(tiny, tmp_path, value, device):
    name = f"{LAYER}.mlp.experts.2.up_proj.weight"
    with editing_tensors(copy_of(tiny("qwen3_moe", 1), tmp_path / "b")) as tensors:
        tensors[name][5, 7] = value
    driver = Driver(tiny("qwen3_moe"), device, quantizes_online=True)
    before = driver.checksum()
    assert f"{name}: " in driver.reload(tmp_path / "b").message
    assert driver.checksum() == before


def test_a_partial_update_must_bring_fused_matrices_together(tiny, tmp_path, device):
    new = all_tensors(tiny("qwen3_moe", 1))
    names = [f"{LAYER}.mlp.experts.{e}.{part}_proj.weight" for e in (0, 3) for part in ("gate", "up")]
    with editing_tensors(copy_of(tiny("qwen3_moe"), tmp_path / "merged")) as tensors:
        tensors.update((name, new[name]) for name in names)
    driver = Driver(tiny("qwen3_moe"), device, quantizes_online=True)

    def update(names):
        (tmp_path / "update").mkdir(exist_ok=True)
        save_file({name: new[name] for name in names}, tmp_path / "update/model.safetensors")
        return driver.reload(tmp_path / "update", partial=True)

    assert "must be replaced together" in update(names[:3]).message
    assert update(names).success
    assert driver.checksum() == Driver(tmp_path / "merged", device, quantizes_online=True).checksum()


def test_a_start_that_cannot_be_honoured_is_refused(tiny, offline, tmp_path):
    for folder, options, cause in [
        (tiny(), {"exclude": ["no.such"]}, "matches no module"),
        (tiny(), {"exclude": ["model"]}, "Nothing is left"),
        (tiny(), {"emulate_w4a4": True}, "activation scales"),
        (tiny(), {"engine": "reference"}, "does not support --quantization nvfp4_online"),
        (offline("qwen2", 0), {"exclude": [LAYER]}, "for a 16-bit checkpoint"),
        (as_awq(tiny(), tmp_path / "awq"), {}, "16-bit or NVFP4"),
    ]:
        with pytest.raises((UsageError, UnsupportedError), match=cause):
            Driver(folder, quantizes_online=True, **options)


STACKS = {"target_modules": ["k_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ADAPTERS = {
    "dora and biases": ("qwen2", {"target_modules": "all-linear", "use_dora": True, "bias": "all"}),
    "saved modules": ("qwen2", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "tied": ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "transposed": ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
    "experts": ("qwen3_moe", STACKS),
    "granite's experts": ("granitemoe", STACKS),
}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("case", ADAPTERS)
def test_an_adapter_is_merged_on_the_way_and_leaves_no_files(tiny, tmp_path, monkeypatch, case, device):
    family, settings = ADAPTERS[case]
    pytest.importorskip("peft", "0.22" if settings is STACKS else None)  # older square experts are refused
    monkeypatch.setenv("NIBBLEFLOW_HOME", str(tmp_path / "home"))
    write_adapter(tmp_path / "adapter", tiny(family, 1), **settings)
    driver = Driver(tiny(family, 0), device, quantizes_online=True)
    expected_hash = EngineClient.hash_weights(tmp_path / "adapter")
    reply = driver.reload(tmp_path / "adapter", expected_weight_hash=expected_hash)
    assert reply.success, reply.message
    assert not list((tmp_path / "home").rglob("*.safetensors"))
    merged = quantized_offline(locate(str(tmp_path / "adapter")).path, tmp_path / "offline")
    assert driver.checksum() == Driver(merged, device).checksum()

    other = driver.reload(tmp_path / "adapter", base_model=str(tiny(family, 0)))
    assert other.success and other.details["weight_version"] != reply.details["weight_version"]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_two_ranks_round_folders_and_merge_adapters_as_one_does(tiny, offline, tmp_path):
    write_adapter(tmp_path / "adapter", tiny("qwen3_moe", 0), **STACKS)
    merged = quantized_offline(locate(str(tmp_path / "adapter")).path, tmp_path / "offline")
    with Driver(tiny("qwen3_moe", 1), quantizes_online=True, tp_size=2) as driver:
        for source, packed in [(None, offline("qwen3_moe", 1)), (tmp_path / "adapter", merged)]:
            assert source is None or driver.reload(source).success
            online = driver.checksum()
            assert driver.reload(packed).success and driver.checksum() == online
