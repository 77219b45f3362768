"""One quantizer for every architecture, against transformers and ModelOpt."""

import json

import pytest
import torch

from nibbleflow.checkpoint.pretrained.folder import open_pretrained
from nibbleflow.checkpoint.pretrained.loading import load_model
from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.checkpoint.verify import verify
from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.quantize import stream
from nibbleflow.quantize.calibrate.residual_probe import ResidualProbe, StopLayer, before_post_norm
from nibbleflow.quantize.calibration import load_calibration
from nibbleflow.quantize.report import read_report
from tests.quantize.test_streaming import MODELOPT, quantize
from tests.support.architectures import ARCHITECTURES, dequantized_model, load_plain, write_architecture
from tests.support.models import all_tensors, editing_json, editing_tensors, reference_logprobs
from tests.support.sources import as_fp8, as_mxfp4

TEXT = load_calibration(None, 2000)


def unseen_tokens(folder):
    return load_calibration(None).tokenize(load_tokenizer(folder), 200)[-2]


def loaded_logprobs(folder):
    model = load_model(open_pretrained(folder), torch.device("cpu"), torch.float32)
    return reference_logprobs(model, unseen_tokens(folder))


def excluded(folder):
    return json.loads((folder / "hf_quant_config.json").read_text())["quantization"]["exclude_modules"]


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_gptq_loses_less_than_max_and_both_read_back(tmp_path, model_type, device):
    source = write_architecture(tmp_path / "source", model_type)
    tokens = unseen_tokens(source)
    expected = reference_logprobs(load_plain(source, all_tensors(source)), tokens)
    kl = {}
    for recipe in ("max", "gptq"):
        notes = quantize(source, tmp_path / recipe, recipe, TEXT, device).provenance.notes
        assert not [note for note in notes if "16 bits" in note or "no calibration token" in note]
        found = reference_logprobs(dequantized_model(tmp_path / recipe, source), tokens)
        assert (loaded_logprobs(tmp_path / recipe) - found).abs().max() < 1e-4
        kl[recipe] = float((expected.exp() * (expected - found)).sum(dim=1).mean())
    assert 0 < kl["gptq"] < 0.6 * kl["max"]
    assert all(len(errors) > 1 for errors in read_report(tmp_path / "gptq").by_layer().values())


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "gpt_oss", "qwen3_5_moe", "phi3", "llama4_text"])
def test_max_writes_modelopts_tensors(tmp_path, model_type):
    """The activation scales check the forward pass too, here also for a gated MLP with a bias."""
    source = write_architecture(tmp_path / "source", model_type)
    quantize(source, tmp_path / "ours", "max", TEXT)
    quantize(source, tmp_path / "theirs", MODELOPT, TEXT)
    ours = all_tensors(tmp_path / "ours")
    theirs = all_tensors(tmp_path / "theirs")
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        if name.endswith("input_scale"):
            assert float(ours[name]) == pytest.approx(float(tensor), rel=0.01), name
        else:
            assert torch.equal(ours[name].view(-1).view(torch.uint8), tensor.view(-1).view(torch.uint8)), name


@pytest.mark.parametrize(
    ("model_type", "kept"),
    [
        ("deepseek_v3", ["mlp.gate", "kv_b_proj"]),
        ("nemotron_h", ["mixer.gate", "conv1d", "A_log", "dt_bias"]),
        ("qwen3_5_moe", ["visual", "conv1d", "in_proj_a", "in_proj_b", "shared_expert_gate", "mlp.gate"]),
        ("gemma4_text", ["router", "per_layer"]),
    ],
)
def test_what_engines_expect_in_16_bits_is_left_untouched(tmp_path, model_type, kept):
    source = write_architecture(tmp_path / "source", model_type)
    quantize(source, tmp_path / "out", "max")
    before = all_tensors(source)
    after = all_tensors(tmp_path / "out")
    for piece in kept:
        names = [
            name for name in before if f".{piece}." in f"{name}." or f".{piece}_" in name.replace("gate_", "")
        ]
        assert names and all(torch.equal(before[name], after[name]) for name in names), piece
    for name in (name for name in after if name.endswith(("weight_scale_2", "input_scale"))):
        partner = name.replace("kv_a_proj_with_mqa", "q_a_proj").replace("in_proj_z", "in_proj_qkv")
        assert after[name] == after.get(partner.replace("up_proj", "gate_proj"), after[name])


@pytest.mark.parametrize(
    ("model_type", "encode"),
    [
        (
            "deepseek_v3",
            lambda folder, target: as_fp8(folder, target, (48, 96)),
        ),  # the last blocks are cut short
        ("qwen3_next", lambda folder, target: as_fp8(folder, target, None)),
        ("gpt_oss", as_mxfp4),
    ],
    ids=["block-fp8", "tensor-fp8", "mxfp4"],
)
def test_a_quantized_source_gives_what_its_values_in_bf16_give(tmp_path, model_type, encode):
    plain = write_architecture(tmp_path / "plain", model_type)
    source = encode(plain, tmp_path / "source")
    expected = reference_logprobs(load_plain(plain, all_tensors(plain)), unseen_tokens(plain))
    assert (loaded_logprobs(source) - expected).abs().max() < 1e-4
    with editing_tensors(plain) as tensors:
        tensors.update({name: tensor.bfloat16() for name, tensor in tensors.items() if "_proj" in name})
    quantize(source, tmp_path / "from source", "gptq")
    quantize(plain, tmp_path / "from plain", "gptq")
    for file in ("model.safetensors", "hf_quant_config.json"):
        assert (tmp_path / "from source" / file).read_bytes() == (tmp_path / "from plain" / file).read_bytes()
    with pytest.raises(NibbleflowError, match="need a 16-bit source"):
        quantize(source, tmp_path / "by ModelOpt", MODELOPT)


def test_mtp_layers_and_other_heads_are_carried_and_excluded(tmp_path):
    source = write_architecture(tmp_path / "source", "deepseek_v3", num_nextn_predict_layers=1)
    with editing_tensors(source) as tensors:
        extra = {
            name.replace("layers.1.", "layers.2."): t.clone()
            for name, t in tensors.items()
            if "layers.1." in name
        }
        extra |= {"mtp.fc.weight": torch.randn(128, 256), "v_head.summary.weight": torch.randn(1, 128)}
        tensors |= extra
    quantize(source, tmp_path / "out", "max")
    after = all_tensors(tmp_path / "out")
    assert all(torch.equal(after[name], tensor) for name, tensor in extra.items())
    assert {"mtp*", "model.layers.2.self_attn.o_proj", "model.layers.2.mlp.experts"} <= {
        *excluded(tmp_path / "out")
    }
    with editing_json(source / "config.json") as config:
        config["num_nextn_predict_layers"] = 0
    with pytest.raises(NibbleflowError, match=r"model\.layers\.2\..*: not a tensor of"):
        quantize(source, tmp_path / "a layer too many", "max")


@pytest.mark.parametrize("model_type", ["mixtral", "gemma4_text", "gpt_oss"])
def test_excluded_experts_are_listed_by_their_parent(tmp_path, model_type):
    source = write_architecture(tmp_path / "source", model_type)
    quantize(source, tmp_path / "out", "gptq", exclude=("model.layers.1.*experts",))
    parents = [name for name in excluded(tmp_path / "out") if name.endswith(".experts")]
    assert len(parents) == 1 and parents[0].startswith("model.layers.1.")
    expected = reference_logprobs(dequantized_model(tmp_path / "out", source), unseen_tokens(source))
    assert (loaded_logprobs(tmp_path / "out") - expected).abs().max() < 1e-4


def test_a_trainers_prefixes_are_dropped(tiny, tmp_path):
    quantize(source := write_architecture(tmp_path / "source", "llama"), tmp_path / "clean", "search")
    with editing_tensors(source) as tensors:
        for name in list(tensors):
            tensors[f"module._orig_mod.{name}"] = tensors.pop(name)
    quantize(source, tmp_path / "out", "search")
    assert (tmp_path / "out/model.safetensors").read_bytes() == (
        tmp_path / "clean/model.safetensors"
    ).read_bytes()


def test_compressed_tensors_is_refused_for_experts_that_stay_stacked(tmp_path):
    with pytest.raises(UsageError, match="no layout for GptOssForCausalLM's experts"):
        quantize(
            write_architecture(tmp_path / "source", "gpt_oss"),
            tmp_path / "out",
            "max",
            format="compressed-tensors",
        )


@pytest.mark.parametrize(
    ("family", "options", "warning"),
    [
        ("gpt2", {}, "Neither SGLang nor vLLM"),
        ("granitemoe", {}, "drops them"),
        ("llama", {"weight_only": True}, "refuses a weight-only export"),
        ("llama", {"format": "compressed-tensors"}, "refuses compressed-tensors"),
    ],
)
def test_each_known_misload_is_warned_of(tiny, tmp_path, family, options, warning):
    assert warning in quantize(tiny(family), tmp_path / "out", "max", **options).provenance.notes[0]


def test_a_width_that_marlin_refuses_is_warned_of(tiny, tmp_path):
    assert not quantize(tiny(), tmp_path / "usual", "max").provenance.notes
    source = write_architecture(tmp_path / "source", "llama", hidden_size=192)
    (note,) = quantize(source, tmp_path / "out", "max").provenance.notes
    assert "SGLang 0.5.17 refuses" in note and "192" in note


@pytest.mark.parametrize(
    ("model_type", "changes", "resumes"),
    [
        ("nemotron_h", {}, True),
        (
            "gemma4_text",
            {
                "num_hidden_layers": 4,
                "layer_types": ["sliding_attention", "full_attention"] * 2,
                "num_kv_shared_layers": 2,
            },
            False,
        ),
    ],
)
def test_a_run_resumes_only_if_all_that_its_layers_hand_on_was_saved(
    tmp_path, monkeypatch, model_type, changes, resumes
):
    source = write_architecture(tmp_path / "source", model_type, **changes)
    expected = quantize(source, tmp_path / "whole", "gptq")
    layers = []
    quantize_layer = stream.StreamingRun._quantize_layer

    def interrupted_once(self, index, *arguments):
        layers.append(index)
        if layers == [0, 1, 2]:
            raise KeyboardInterrupt
        quantize_layer(self, index, *arguments)

    monkeypatch.setattr(stream, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(stream.StreamingRun, "_quantize_layer", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        quantize(source, tmp_path / "out", "gptq")
    assert quantize(source, tmp_path / "out", "gptq") == expected
    assert layers[3:] == ([2, 3] if resumes else [0, 1, 2, 3])
    verify(tmp_path / "out")


@pytest.mark.parametrize(
    ("use", "factor"),
    [
        (lambda output, residual: residual + output, 1),
        (
            lambda output, residual: (
                torch.nn.functional.dropout(output.view(output.shape), 0.1, False) * 0.25 + residual
            ),
            4,
        ),
        (lambda output, residual: residual + torch.nn.functional.rms_norm(output, [4]), None),
        (lambda output, residual: residual + output * residual.sigmoid(), None),
    ],
    ids=["added", "scaled", "behind a norm", "gated"],
)
def test_the_probe_finds_a_residual_only_where_the_output_joins_it_directly(use, factor):
    residual = torch.randn(2, 3, 4)
    with pytest.raises(StopLayer) as stop:
        use(ResidualProbe.for_output(torch.zeros(2, 3, 8), 4), residual)
    assert (
        stop.value.residual is None if factor is None else torch.equal(stop.value.residual, residual * factor)
    )


def test_a_change_before_a_post_norm_makes_half_of_the_change_that_was_asked_behind_it():
    torch.manual_seed(0)
    outputs = torch.randn(8, 512) * torch.logspace(-1, 2, 8)[:, None]
    change = 0.01 * torch.randn(8, 512)
    gain = 3 * torch.randn(512).sign()
    moved = outputs + before_post_norm(change, outputs, gain)
    before, after = (torch.nn.functional.rms_norm(rows, [512], gain) for rows in (outputs, moved))
    assert ((after - before) - change / 2).norm() < 0.1 * change.norm() / 2
