"""Merged adapters against PEFT's own forward pass and merge."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from nibbleflow.checkpoint.chat import read_chat
from nibbleflow.checkpoint.verify import verify
from nibbleflow.errors import CheckpointError, NibbleflowError, UsageError
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.locate import locate, locate_again, locate_source
from tests.support.adapters import load, logits, write_adapter
from tests.support.architectures import ARCHITECTURES, write_architecture
from tests.support.models import (
    CHAT_TEMPLATE,
    VOCABULARY,
    all_tensors,
    copy_of,
    editing_json,
    editing_tensors,
    flip_byte,
    write_model,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
WEIGHTS = "adapter_model.safetensors"
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ENDS = ["embed_tokens", "lm_head"]
CASES = {
    "all linear": ("qwen2", {"target_modules": "all-linear"}),
    "rslora and patterns": (
        "qwen2",
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.mlp.down_proj": 20}},
    ),
    "dora": ("qwen2", {"use_dora": True, "target_modules": ["q_proj", "down_proj", "embed_tokens"]}),
    "biases": ("qwen2", {"bias": "all", "lora_bias": True, "target_modules": ["q_proj"]}),
    "saved modules": ("qwen2", {"modules_to_save": [*ENDS, "input_layernorm"]}),
    "embedding and head": ("qwen2", {"target_modules": ENDS}),
    "tied embedding": ("tied", {"target_modules": ["embed_tokens"]}),
    "tied head": ("tied", {"target_modules": ["lm_head"]}),
    "tied and saved": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "kept tied": ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "kept tied and saved": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "fan in fan out": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "experts one by one": ("mixtral", EXPERTS | {"rank_pattern": {"experts.down_proj": 2}}),
    "experts as modules": ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj", "gate"]}),
    "transposed experts": ("gpt_oss", EXPERTS),
    "llama 4 experts": ("llama4_text", EXPERTS),
    "converted experts": ("qwen3_vl_moe", EXPERTS),
    "renamed": ("gemma3", {"target_modules": ["q_proj"]}),
}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("NIBBLEFLOW_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Return a function from a family to a model in float32, in which a merge is all but exact."""

    @cache
    def build(family="qwen2"):
        folder = tmp_path_factory.mktemp(family)
        if family in ARCHITECTURES:
            return write_architecture(folder, family, dtype=torch.float32)
        return write_model(folder, family.replace("tied", "llama"), dtype=torch.float32)

    return build


@pytest.fixture
def adapter(base, tmp_path):
    write_adapter(tmp_path / "adapter", base())
    return tmp_path / "adapter"


def assert_answers_like(folder, model):
    torch.testing.assert_close(logits(load(folder)), logits(model), atol=2e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_the_merged_model_answers_as_peft_does(case, base, tmp_path):
    family, settings = CASES[case]
    model = write_adapter(tmp_path / "adapter", base(family), **settings)
    merged = locate(str(tmp_path / "adapter")).path
    assert (logits(model) - logits(load(base(family)))).abs().max() > 0.02
    assert_answers_like(merged, model)
    added = {"lm_head.weight"} if case.startswith("tied") else set()
    assert all_tensors(merged).keys() == all_tensors(base(family)).keys() | added


def test_a_16_bit_base_gets_the_rounding_of_pefts_own_merge(tiny, tmp_path):
    expected = write_adapter(tmp_path / "adapter", tiny("qwen2")).merge_and_unload().state_dict()
    for name, tensor in all_tensors(locate(str(tmp_path / "adapter")).path).items():
        assert tensor.dtype == torch.bfloat16
        assert (tensor == expected[name].bfloat16()).float().mean() > 0.999


def test_an_adapter_of_only_the_text_model_of_a_wrapper(base, tmp_path):
    from transformers import AutoModelForCausalLM

    text_model = AutoModelForCausalLM.from_pretrained(base("qwen3_5_moe"), dtype=torch.float32)
    model = write_adapter(tmp_path / "adapter", text_model, target_modules=["q_proj", "out_proj"])
    assert not any("language_model" in name for name in load_file(tmp_path / "adapter" / WEIGHTS))
    assert_answers_like(locate(str(tmp_path / "adapter")).path, model)


def test_an_fp8_base_becomes_16_bit(base, tmp_path):
    fp8 = copy_of(base(), tmp_path / "fp8")
    plain = copy_of(base(), tmp_path / "plain")
    with editing_tensors(fp8) as codes, editing_tensors(plain) as values:
        for name in [name for name in codes if name.endswith("_proj.weight")]:
            scale = codes[name].abs().max() / 448
            codes[name] = (codes[name] / scale).to(torch.float8_e4m3fn)
            codes[f"{name}_scale_inv"] = scale
            values[name] = codes[name].float() * scale
    with editing_json(fp8 / "config.json") as config:
        config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    expected = write_adapter(tmp_path / "adapter", plain).merge_and_unload().state_dict()
    merged = locate(str(tmp_path / "adapter"), base_model=str(fp8)).path
    assert verify(merged).summary.format == "16-bit" and all_tensors(merged).keys() == expected.keys()
    for name, tensor in all_tensors(merged).items():
        torch.testing.assert_close(tensor.float(), expected[name], atol=1e-6, rtol=2**-8)


def test_an_mxfp4_base_becomes_16_bit(base, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    mxfp4 = copy_of(base("gpt_oss"), tmp_path / "mxfp4")
    plain = copy_of(base("gpt_oss"), tmp_path / "plain")
    torch.manual_seed(0)
    with editing_tensors(mxfp4) as codes, editing_tensors(plain) as values:
        for name in [name for name in codes if name.endswith("_proj")]:
            num_experts, num_inputs, num_outputs = codes.pop(name).shape
            shape = (num_experts, num_outputs, num_inputs // 32)
            blocks = codes[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = codes[f"{name}_scales"] = torch.randint(119, 123, shape, dtype=torch.uint8)
            values[name] = convert_moe_packed_tensors(blocks, scales).float().cpu().contiguous()
    with editing_json(mxfp4 / "config.json") as config:
        config["quantization_config"] = {"quant_method": "mxfp4"}
    expected = write_adapter(tmp_path / "adapter", plain, **EXPERTS).merge_and_unload().state_dict()
    merged = all_tensors(locate(str(tmp_path / "adapter"), base_model=str(mxfp4)).path)
    assert merged.keys() == expected.keys()
    for name, tensor in merged.items():
        torch.testing.assert_close(tensor.float(), expected[name], atol=1e-6, rtol=2**-8)


@pytest.mark.parametrize(("family", "saved"), [("qwen2", ENDS), ("tied", None), ("tied", ["lm_head"])])
def test_new_tokens_and_the_adapters_template_win(family, saved, base, tmp_path):
    folder = tmp_path / "adapter"
    resized = load(base(family))
    resized.resize_token_embeddings(VOCABULARY + 4, mean_resizing=False)
    model = write_adapter(folder, resized, modules_to_save=saved)
    tokenizer = Tokenizer.from_file(str(base(family) / "tokenizer.json"))
    tokenizer.add_special_tokens([f"<{number}>" for number in range(7)])
    tokenizer.save(str(folder / "tokenizer.json"))
    assert read_chat(locate(str(folder)).path).template == CHAT_TEMPLATE
    (folder / "tokenizer_config.json").write_text('{"chat_template": "its own"}')
    merged = locate(str(folder)).path
    assert read_chat(merged).template == "its own" and verify(merged).summary.vocab_size == VOCABULARY + 4
    assert (merged / "tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()
    assert_answers_like(merged, model)

    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    save_file({name: tensor for name, tensor in tensors.items() if "lora" in name}, folder / WEIGHTS)
    with pytest.raises(CheckpointError, match="token id 263, but the adapter holds no embedding"):
        locate(str(folder))


def test_a_merge_is_reused_repaired_and_the_same_each_time(adapter, base, home):
    first = locate(str(adapter))
    shard = first.path / "model.safetensors"
    written = shard.stat().st_mtime_ns
    content = {path.name: path.read_bytes() for path in first.path.iterdir()}
    assert locate(str(adapter)) == first and shard.stat().st_mtime_ns == written
    flip_byte(shard)
    assert {path.name: path.read_bytes() for path in locate(str(adapter)).path.iterdir()} == content
    assert list((home / "checkpoints").iterdir()) == [first.path]
    write_adapter(adapter, base(), seed=1)
    second = locate(str(adapter))
    assert second.path != first.path and second.lineage.base == first.lineage.base
    assert second.lineage.adapter.version != first.lineage.adapter.version


def test_from_the_hub_at_the_recorded_revision(adapter, base, tiny, hub, home):
    expected = (locate(str(adapter)).path / "model.safetensors").read_bytes()
    hub.publish("owner/adapter", adapter)
    with pytest.raises(NibbleflowError, match=r"(?s)the base of owner/adapter, cannot be used.*--base-model"):
        locate("owner/adapter")  # which names a folder of this machine
    hub.publish("owner/base", tiny("qwen2", 1))
    base_commit = hub.publish("owner/base", base(), branch="v1")
    with editing_json(adapter / "adapter_config.json") as config:
        config.update(base_model_name_or_path="owner/base", revision="v1")
    commit = hub.publish("owner/adapter", adapter)
    snapshot = locate("owner/adapter")
    assert (snapshot.commit, snapshot.lineage.base.commit) == (commit, base_commit)
    assert (snapshot.path / "model.safetensors").read_bytes() == expected

    # Another worker gets the same model, though both branches have moved.
    shutil.rmtree(home)
    hub.publish("owner/base", tiny("qwen2", 1), branch="v1")
    hub.publish("owner/adapter", tiny("qwen2", 1))
    again = locate_again(snapshot.model, snapshot.commit, snapshot.lineage, None, HubOptions())
    assert again.lineage == snapshot.lineage and (again.path / "model.safetensors").read_bytes() == expected


def test_from_a_bucket_on_another_machines_base(adapter, base, bucket):
    expected = (locate(str(adapter)).path / "model.safetensors").read_bytes()
    with editing_json(adapter / "adapter_config.json") as config:
        config["base_model_name_or_path"] = "/elsewhere/base"
    for path in adapter.iterdir():
        bucket.upload_file(str(path), f"run/{path.name}")
    with pytest.raises(NibbleflowError, match=r"(?s)no such folder.*--base-model"):
        locate(f"s3://{bucket.name}/run")
    merged = locate(f"s3://{bucket.name}/run", base_model=str(base())).path
    assert (merged / "model.safetensors").read_bytes() == expected


Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"
REFUSALS = {
    "of type IA3": ({"peft_type": "IA3"}, {}),
    "for SEQ_CLS": ({"task_type": "SEQ_CLS"}, {}),
    "init_lora_weights='pissa'": ({"init_lora_weights": "pissa"}, {}),
    "sets layer_replication": ({"layer_replication": [[0, 2], [0, 2]]}, {}),
    "sets alora_invocation_tokens": ({"alora_invocation_tokens": [1]}, {}),
    "not a regular expression": ({"rank_pattern": {"(": 2}}, {}),
    r"lora_A has shape \[4, 128\], expected \[8, 128\]": ({"r": 8}, {}),
    "lora_magnitude_vector is missing": ({"use_dora": True}, {}),
    "lora_magnitude_vector has no place": ({}, {f"{Q_PROJ}.lora_magnitude_vector": torch.ones(256)}),
    "v_head.weight: not a tensor of": ({}, {"v_head.weight": torch.ones(1)}),
    "layers.7.self_attn.q_proj: not a module": (
        {},
        {f"{Q_PROJ.replace('0', '7')}.lora_A.weight": torch.ones(1)},
    ),
    "NaN": ({}, {f"{Q_PROJ}.lora_A.weight": torch.full((4, 128), torch.nan)}),
    "lm_head.weight: missing, though": (
        {},
        {"base_model.model.model.embed_tokens.weight": torch.ones(300, 128)},
    ),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_what_cannot_be_merged_is_refused_before_the_base_is_downloaded(cause, adapter, base, hub):
    settings, extra = REFUSALS[cause]
    hub.publish("owner/base", base())
    with editing_json(adapter / "adapter_config.json") as config:
        config.update(settings)
    save_file(
        {name: t.clone() for name, t in load_file(adapter / WEIGHTS).items()} | extra, adapter / WEIGHTS
    )
    with pytest.raises(NibbleflowError, match=cause):
        locate(str(adapter), base_model="owner/base")
    assert set(hub.downloads) <= {"config.json"}


def test_a_pickled_adapter_is_refused(adapter):
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    with pytest.raises(CheckpointError, match="is pickled and is never loaded"):
        locate(str(adapter))


def test_a_4_bit_source_or_base_is_refused_before_its_weights_are_downloaded(adapter, tiny, hub):
    hub.publish("owner/nvfp4", tiny("qwen2", nvfp4=True))
    for model, base_model in (("owner/nvfp4", None), (str(adapter), "owner/nvfp4")):
        with pytest.raises(NibbleflowError, match="already quantized"):
            locate_source(model, None, HubOptions(), base_model)
    assert set(hub.downloads) == {"config.json", "hf_quant_config.json"}


def test_an_adapter_beside_full_weights_is_never_ignored(adapter, base):
    expected = (locate(str(adapter)).path / "model.safetensors").read_bytes()
    shutil.copytree(base(), adapter, dirs_exist_ok=True)
    with pytest.raises(NibbleflowError, match="both full weights and an adapter"):
        locate(str(adapter))
    assert (locate(str(adapter), base_model=str(adapter)).path / "model.safetensors").read_bytes() == expected
    with pytest.raises(UsageError, match="is not one"):
        locate(str(base()), base_model=str(base()))


def test_quantize_records_the_adapter_and_its_base(adapter, base, tmp_path, capsys):
    from nibbleflow.cli.checkpoints import quantize
    from nibbleflow.lifecycle.options import SourceOptions
    from nibbleflow.options.common import DeviceOptions
    from nibbleflow.quantize.options import QuantizeOptions

    recipe = QuantizeOptions(recipe="max", weight_only=True)
    quantize(SourceOptions(model=str(adapter)), tmp_path / "out", recipe, DeviceOptions(device="cpu"))
    lineage = json.loads((tmp_path / "out/nibbleflow.json").read_text())["provenance"]["lineage"]
    assert (lineage["adapter"]["model"], lineage["base"]["model"]) == (str(adapter), str(base()))
    assert "Merged into" in capsys.readouterr().out
