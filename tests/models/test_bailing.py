"""Bailing MoE, which transformers lacks, against a forward pass that shares no code with the engine."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from nibbleflow import fake_quantize
from nibbleflow.errors import NibbleflowError
from nibbleflow.models.families import read_architecture
from tests.engine.test_deterministic import assert_batch_invariant
from tests.models.test_families import assert_driver_matches
from tests.support.driver import Driver
from tests.support.models import SHAPE, all_tensors, write_tokenizer

FIRST = SHAPE | {
    "model_type": "bailing_moe",
    "architectures": ["BailingMoeForCausalLM"],
    "auto_map": {"AutoConfig": "configuration_bailing_moe.BailingMoeConfig"},
    "rms_norm_eps": 1e-5,
    "rope_theta": 600_000,
    "first_k_dense_replace": 1,
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "num_shared_experts": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
    "use_qkv_bias": True,
}
SECOND = FIRST | {
    "architectures": ["BailingMoeV2ForCausalLM"],
    "use_qkv_bias": False,
    "use_qk_norm": True,
    "rotary_dim": 32,
    "score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}


def write_bailing(folder, config, seed=0):
    folder.mkdir(exist_ok=True)
    torch.manual_seed(seed)
    shapes = {
        "model.word_embeddings.weight": (260, 128),
        "lm_head.weight": (260, 128),
        "model.norm.weight": (128,),
    }

    def add_mlp(module, width):
        shapes.update({f"{module}.{part}_proj.weight": (width, 128) for part in ("gate", "up")})
        shapes[f"{module}.down_proj.weight"] = (128, width)

    for layer in ("model.layers.0", "model.layers.1"):
        shapes |= {f"{layer}.{norm}_layernorm.weight": (128,) for norm in ("input", "post_attention")}
        shapes[f"{layer}.attention.query_key_value.weight"] = (8 * 64, 128)
        shapes[f"{layer}.attention.dense.weight"] = (128, 4 * 64)
        if config["use_qkv_bias"]:
            shapes[f"{layer}.attention.query_key_value.bias"] = (8 * 64,)
        if config.get("use_qk_norm"):
            shapes |= {f"{layer}.attention.{norm}_layernorm.weight": (64,) for norm in ("query", "key")}
    add_mlp("model.layers.0.mlp", 256)
    add_mlp("model.layers.1.mlp.shared_experts", 128)
    for expert in range(8):
        add_mlp(f"model.layers.1.mlp.experts.{expert}", 64)
    shapes["model.layers.1.mlp.gate.weight"] = (8, 128)
    if config is SECOND:
        shapes |= {"model.layers.1.mlp.gate.expert_bias": (8,), "model.layers.2.eh_proj.weight": (128, 256)}
    tensors = {
        name: torch.randn(shape) * (0.06 if len(shape) > 1 else 0.3) + ("norm" in name)
        for name, shape in shapes.items()
    }
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


class Bailing:
    """The model as SGLang's source defines it, called as transformers' models are."""

    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.weights = {name: tensor.float() for name, tensor in all_tensors(folder).items()}

    def __call__(self, batch):
        states = self.weights["model.word_embeddings.weight"][batch[0]]
        for layer, feed_forward in (("model.layers.0", self.mlp), ("model.layers.1", self.moe)):
            states = states + self.attend(f"{layer}.attention", self.norm(f"{layer}.input_layernorm", states))
            states = states + feed_forward(
                f"{layer}.mlp", self.norm(f"{layer}.post_attention_layernorm", states)
            )
        return SimpleNamespace(logits=self.project("lm_head", self.norm("model.norm", states))[None])

    def project(self, module, x):
        return x @ self.weights[f"{module}.weight"].T + self.weights.get(f"{module}.bias", 0)

    def norm(self, module, x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * self.weights[f"{module}.weight"]

    def rotate(self, x):
        half = self.config.get("rotary_dim", 64) // 2
        angles = torch.arange(len(x))[:, None, None] * 600_000 ** (-torch.arange(half) / half)
        turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], dim=-1)

    def attend(self, module, x):
        queries, keys, values = (
            self.project(f"{module}.query_key_value", x).view(-1, 8, 64).split([4, 2, 2], 1)
        )
        if self.config.get("use_qk_norm"):
            queries = self.norm(f"{module}.query_layernorm", queries)
            keys = self.norm(f"{module}.key_layernorm", keys)
        scores = (
            torch.einsum("qhd,khd->hqk", self.rotate(queries), self.rotate(keys).repeat_interleave(2, 1)) / 8
        )
        weights = (scores + torch.full(scores.shape, -torch.inf).triu(1)).softmax(-1)
        mixed = torch.einsum("hqk,khd->qhd", weights, values.repeat_interleave(2, 1))
        return self.project(f"{module}.dense", mixed.flatten(1))

    def mlp(self, module, x):
        gate = self.project(f"{module}.gate_proj", x)
        return self.project(
            f"{module}.down_proj", gate * gate.sigmoid() * self.project(f"{module}.up_proj", x)
        )

    def moe(self, module, x):
        outputs = []
        for token, logits in zip(x, self.project(f"{module}.gate", x), strict=True):
            scores = keys = logits.softmax(0)
            allowed = range(8)
            if self.config.get("score_function") == "sigmoid":
                scores = logits.sigmoid()
                keys = scores + self.weights[f"{module}.gate.expert_bias"]
                best_pairs = keys.view(4, 2).sum(1).argsort()[-2:].tolist()
                allowed = [expert for expert in allowed if expert // 2 in best_pairs]
            chosen = sorted(allowed, key=keys.__getitem__)[-3:]
            total = sum(scores[expert] * self.mlp(f"{module}.experts.{expert}", token) for expert in chosen)
            outputs.append(total / scores[chosen].sum() * self.config.get("routed_scaling_factor", 1))
        return torch.stack(outputs) + self.mlp(f"{module}.shared_experts", x)


@pytest.mark.parametrize("config", [FIRST, SECOND], ids=["first version", "second version"])
def test_the_engine_matches_an_independent_forward_pass(tmp_path, config, device):
    folder = write_bailing(tmp_path, config)
    assert_driver_matches(Driver(folder, device, chunked_prefill_size=70), folder, device, Bailing(folder))


def test_online_quantization_a_reload_preemption_and_deterministic_mode(tmp_path, device):
    old, new = (write_bailing(tmp_path / str(seed), SECOND, seed) for seed in (0, 1))
    options = {"deterministic": True, "chunked_prefill_size": 70, "max_total_tokens": 224}
    driver = Driver(old, device, quantizes_online=True, **options)
    assert driver.reload(new).success
    assert driver.checksum() == Driver(new, device, quantizes_online=True, **options).checksum()
    model = Bailing(new)
    weights = model.weights
    for name in list(weights):
        if name.endswith("gate_proj.weight"):
            up = name.replace("gate_proj", "up_proj")
            weights[name], weights[up] = fake_quantize(weights[name], weights[up])
        elif name.endswith(("query_key_value.weight", "dense.weight", "down_proj.weight")):
            weights[name] = fake_quantize(weights[name])
    assert_driver_matches(driver, new, device, model, new_tokens=50)
    assert driver.engine.scheduler.num_preemptions
    assert_batch_invariant(driver, 3)


@pytest.mark.slow
def test_two_ranks_match_it_too(tmp_path):
    folder = write_bailing(tmp_path, SECOND)
    with Driver(folder, tp_size=2) as driver:
        assert_driver_matches(driver, folder, "cpu", Bailing(folder))


def test_the_published_configuration_of_ling_is_read(shared):
    model = read_architecture(json.loads((shared / "configs/inclusionAI--Ling-1T/config.json").read_text()))
    num_weights = sum((each.experts or 1) * each.rows * (each.columns or 1) for each in model.parameters())
    assert (round(num_weights / 1e9), model.layers[0].mixer.rotary_dim) == (1000, 64)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"norm_head": True}, "norm_head"),
        ({"rotary_dim": None}, "rotary_dim is missing"),
        ({"score_function": "softmax"}, "neither a plain softmax"),
        ({"n_group": 3}, "n_group must divide"),
    ],
)
def test_what_it_would_compute_wrongly_is_refused(change, cause):
    with pytest.raises((NibbleflowError, ValueError), match=cause):
        read_architecture(SECOND | change)
